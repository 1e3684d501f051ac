//! The identity and UID hash of every pod's address, in twelve bytes for each of IPv4.

use std::collections::hash_map::Entry;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use foldhash::HashMap;

use super::tables::{IdentityId, PodPeer};

/// A compact map from each pod's address to its identity.
#[derive(Debug, Default)]
pub struct PeerTable {
    v4: HashMap<Ipv4Addr, Row>,
    v6: HashMap<Ipv6Addr, Row>,
    /// Each identity in use, and how many rows have it. One that none has is in `spare`.
    identities: Vec<(IdentityId, u32)>,
    numbers: HashMap<IdentityId, u32>,
    spare: Vec<u32>,
}

#[derive(Clone, Copy, Debug)]
struct Row {
    identity: u32,
    pod_uid_hash: u32,
}

impl PeerTable {
    pub fn len(&self) -> usize {
        self.v4.len() + self.v6.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn get(&self, address: IpAddr) -> Option<PodPeer> {
        let row = match address {
            IpAddr::V4(address) => self.v4.get(&address),
            IpAddr::V6(address) => self.v6.get(&address),
        };
        row.map(|row| self.peer(row))
    }

    pub fn iter(&self) -> impl Iterator<Item = (IpAddr, PodPeer)> {
        let v4 = self.v4.iter().map(|(&address, row)| (IpAddr::from(address), row));
        let v6 = self.v6.iter().map(|(&address, row)| (IpAddr::from(address), row));
        v4.chain(v6).map(|(address, row)| (address, self.peer(row)))
    }

    /// Makes room in an empty table at once. Growing would hold two tables for a moment.
    pub fn prepare_for(&mut self, addresses: impl Iterator<Item = IpAddr>) {
        if self.is_empty() {
            let (v4, v6) = addresses.fold((0, 0), |(v4, v6), it| match it {
                IpAddr::V4(_) => (v4 + 1, v6),
                IpAddr::V6(_) => (v4, v6 + 1),
            });
            self.v4.reserve(v4);
            self.v6.reserve(v6);
        }
    }

    /// Gives what was there before.
    pub fn set(&mut self, address: IpAddr, peer: Option<PodPeer>) -> Option<PodPeer> {
        let row = peer.map(|peer| Row {
            identity: self.take(peer.identity),
            pod_uid_hash: peer.pod_uid_hash,
        });
        let before = match (address, row) {
            (IpAddr::V4(address), Some(row)) => self.v4.insert(address, row),
            (IpAddr::V6(address), Some(row)) => self.v6.insert(address, row),
            (IpAddr::V4(address), None) => self.v4.remove(&address),
            (IpAddr::V6(address), None) => self.v6.remove(&address),
        }?;
        let (identity, users) = &mut self.identities[before.identity as usize];
        *users -= 1;
        if *users == 0 {
            self.numbers.remove(identity);
            self.spare.push(before.identity);
        }
        Some(self.peer(&before))
    }

    fn peer(&self, row: &Row) -> PodPeer {
        PodPeer {
            identity: self.identities[row.identity as usize].0,
            pod_uid_hash: row.pod_uid_hash,
        }
    }

    fn take(&mut self, identity: IdentityId) -> u32 {
        let number = match self.numbers.entry(identity) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(new) => *new.insert(self.spare.pop().unwrap_or_else(|| {
                self.identities.push(Default::default());
                self.identities.len() as u32 - 1
            })),
        };
        let entry = &mut self.identities[number as usize];
        *entry = (identity, entry.1 + 1);
        number
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_answers_as_a_map_would_and_reuses_the_room_of_identities_that_are_gone() {
        let (mut table, mut map) = (PeerTable::default(), HashMap::default());
        for step in 0..1000u32 {
            let address = match (step * 7 % 10) as u8 {
                host @ ..5 => IpAddr::from([10, 0, 0, host]),
                host => IpAddr::from([host; 16]),
            };
            let peer = (step % 7 > 0).then_some(PodPeer {
                identity: IdentityId([(step / 4) as u8; 16]),
                pod_uid_hash: step,
            });
            let before = match peer {
                Some(peer) => map.insert(address, peer),
                None => map.remove(&address),
            };
            assert_eq!(table.set(address, peer), before);
            assert_eq!(table.get(address), peer);
            assert_eq!(HashMap::from_iter(table.iter()), map);
        }
        assert!(table.identities.len() <= 5);
    }
}
