//! Describes the node's devices to the programs.

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, Ipv6Addr};

use weir_model::Family;
use weir_plan::{Device, DeviceReport, Role};

use crate::error::Error;
use crate::layout::{self, Addr, ROLE_BRIDGE, ROLE_LOOPBACK, ROLE_POD, ROLE_UPLINK, addr};
use crate::links::Links;
use crate::maps::Maps;
use crate::sys::Hook;
use crate::table::Table;

const ETHERNET_HEADER: u8 = 14;

pub struct Devices {
    devices: Table<u32, layout::Device>,
    pods: Table<Addr, u32>,
    pub report: Vec<DeviceReport>,
}

/// Egress comes first: a flow that ingress translates must find it there for its answers.
pub fn hooks(device: &Device) -> &'static [Hook] {
    if device.role == Role::Bridge { &[] } else { &[Hook::Egress, Hook::Ingress] }
}

/// Whether someone else would miss the packets that take the short cut.
pub fn is_watched(device: &Device, links: &Links) -> bool {
    let shared = |&hook: &Hook| links.is_shared(device.index, hook);
    !device.blockers.is_empty()
        || (matches!(device.role, Role::Pod { .. }) && hooks(device).iter().any(shared))
}

impl Devices {
    pub fn new(maps: &Maps) -> Result<Self, Error> {
        Ok(Self { devices: maps.table("devices")?, pods: maps.table("pods")?, report: Vec::new() })
    }

    pub fn veth_addresses(&self) -> BTreeMap<u32, Vec<IpAddr>> {
        let mut veths = BTreeMap::<u32, Vec<IpAddr>>::new();
        for (address, index) in BTreeMap::from_iter(self.pods.read_all().unwrap_or_default()) {
            veths.entry(index).or_default().push(Ipv6Addr::from(address).to_canonical());
        }
        veths
    }

    pub fn write(
        &mut self,
        devices: &[Device],
        short_cut: impl Fn(&Device) -> bool,
    ) -> Result<(), Error> {
        let (mut rows, mut pods) = (HashMap::new(), HashMap::new());
        self.report.clear();
        for device in devices {
            let (role, word) = match device.role {
                Role::Pod { .. } => (ROLE_POD, "pod"),
                Role::Uplink => (ROLE_UPLINK, "uplink"),
                Role::Loopback => (ROLE_LOOPBACK, "loopback"),
                Role::Bridge => (ROLE_BRIDGE, "bridge"),
            };
            let (addresses, peer_mac, peer_netns) = match &device.role {
                Role::Pod { addresses, mac, netns, .. } => (addresses.as_slice(), *mac, *netns),
                _ => Default::default(),
            };
            let snat = |family: Family| {
                family.first(device.snat_addresses.iter().copied()).map(addr).unwrap_or_default()
            };
            let short_cut = [ROLE_POD, ROLE_UPLINK].contains(&role) && short_cut(device);
            let row = layout::Device {
                snat_v4: snat(Family::V4),
                snat_v6: snat(Family::V6),
                peer_mac,
                mac: device.mac.unwrap_or_default(),
                role,
                l3_offset: device.mac.map_or(0, |_| ETHERNET_HEADER),
                bridged: device.bridged.into(),
                short_cut: short_cut.into(),
                peer_netns,
                pad: 0,
            };
            rows.insert(device.index, row);
            // Of two veths with one address the newer has it, and it comes later.
            pods.extend(addresses.iter().map(|&address| (addr(address), device.index)));
            if role != ROLE_BRIDGE {
                self.report.push(DeviceReport {
                    name: device.name.clone(),
                    role: word.into(),
                    addresses: addresses.to_vec(),
                    short_cut,
                    short_cut_blocked_by: device.blockers.iter().map(ToString::to_string).collect(),
                });
            }
        }

        let (old_rows, old_pods) = (self.devices.read_all()?, self.pods.read_all()?);
        let reports = [
            self.devices.report(rows.len(), self.devices.write_changed(&old_rows, &rows)?.len()),
            self.pods.report(pods.len(), self.pods.write_changed(&old_pods, &pods)?.len()),
        ];
        self.pods.delete_gone(&old_pods, &pods)?;
        self.devices.delete_gone(&old_rows, &rows)?;
        match reports.iter().find(|report| report.missing > 0) {
            None => Ok(()),
            Some(full) => Err(Error::full(full, "the number of nodes")),
        }
    }
}
