//! Runs the commands that a preset comes to.

use std::fmt::Write;

use anyhow::Result;
use weir_model::{Family, Pod};

use super::{Network, ip_flag};
use crate::netns::Netns;
use crate::presets::{Iptables, Setup, Site, Wireguard};
use crate::{Host, HostPort, in_parallel, tun};

impl Network {
    pub(super) fn wire_preset(&self, site: &Site) -> Result<()> {
        let (router, iptables) = (&self.router.netns, site.preset.iptables);
        for (index, node) in self.nodes.iter().enumerate() {
            if let Some((near, far)) = site.tun(index) {
                let ends = (tun::create(router, &near)?, tun::create(&node.host.netns, far)?);
                self.runtime.handle.spawn(tun::pump(ends.0, ends.1));
            }
        }
        let namespaces: Vec<_> = self.nodes.iter().map(|node| node.host.netns.path()).collect();
        apply(router, iptables, self.wiring.router_base(), site.router(&namespaces))?;
        in_parallel(self.wiring.layout.nodes.iter().zip(&self.nodes), |(node, member)| {
            let mut setup = site.node(node.index);
            setup.ip.extend(self.wiring.bridge(node));
            apply(&member.host.netns, iptables, crate::wiring::base(), setup)?;
            self.hasten_proxy_arp(&member.host.netns)
        })
        .map(drop)
    }

    /// Joins a new pod to its node by `link`.
    pub(super) fn wire_preset_pod(
        &mut self,
        index: usize,
        pod: &Pod,
        host: &Host,
        link: &str,
    ) -> Result<()> {
        let Some(site) = &self.wiring.site else { return Ok(()) };
        let (node, iptables) = (&self.nodes[index].host.netns, site.preset.iptables);
        let host_ports = HostPort::all_of(pod, &self.wiring.options.host_ports);
        if !host_ports.is_empty() && self.with_host_ports.insert(index) {
            apply(node, iptables, Vec::new(), site.before_host_ports(index))?;
        }
        let netns = host.netns.path();
        let setup = site.pod(index, pod, link, &netns, &host_ports)?;
        let [outer, inner] = match site.makes_veths() {
            true => [Vec::new(), crate::wiring::base()],
            false => self.wiring.pod(&self.wiring.layout.nodes[index], link, &netns, &pod.ips),
        };
        apply(node, iptables, outer, setup.node)?;
        apply(&host.netns, iptables, inner, setup.pod)?;
        apply(&self.router.netns, iptables, Vec::new(), setup.router)
    }
}

/// `first` are `ip` commands to run before the others.
fn apply(netns: &Netns, iptables: Iptables, first: Vec<String>, setup: Setup) -> Result<()> {
    let run = |name, arguments: &[&str], lines: &[String]| match lines {
        [] => Ok(()),
        _ => netns.run(name, arguments, &lines.join("\n")),
    };
    run("ip", &["-batch", "-"], &[&first[..], &setup.ip].concat())?;
    for (&family, rules) in &setup.rules {
        run("ip", &[ip_flag(family), "-batch", "-"], rules)?;
    }
    run("bridge", &["-batch", "-"], &setup.bridge)?;
    setup.wireguard.iter().try_for_each(|device| configure_wireguard(netns, device))?;
    netns.sysctls(&Vec::from_iter(setup.sysctls.iter().map(|(name, value)| (&**name, *value))))?;
    for &family in setup.iptables.keys() {
        let restore = if family == Family::V4 { "iptables-restore" } else { "ip6tables-restore" };
        netns.run(
            iptables.program(),
            &[restore, "--noflush", "--wait"],
            &setup.iptables_script(family),
        )?;
    }
    run("nft", &["-f", "-"], &setup.nft)
}

fn configure_wireguard(netns: &Netns, device: &Wireguard) -> Result<()> {
    // The lab is sealed, so the keys guard nothing.
    let private_key = |node: usize| format!("{:A<43}=", format!("weirlab{node:02}"));
    let mut text = format!(
        "[Interface]\nPrivateKey={}\nListenPort={}\n",
        private_key(device.node),
        device.port
    );
    for peer in &device.peers {
        let key = netns.output("wg", &["pubkey"], &private_key(peer.node))?;
        writeln!(text, "[Peer]\nPublicKey={}\nEndpoint={}", key.trim(), peer.endpoint)?;
        peer.allowed.iter().try_for_each(|range| writeln!(text, "AllowedIPs={range}"))?;
    }
    netns.run("wg", &["setconf", device.device, "/dev/stdin"], &text)
}
