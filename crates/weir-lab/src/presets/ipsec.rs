//! ESP between the nodes, with fixed keys in place of an IKE daemon's.

use ipnet::IpNet;
use weir_model::Family;

use super::catalog::Transport;
use super::setup::{Setup, by_family};
use super::site::{Site, SiteNode, SiteStack};

/// The lab is sealed, so the key guards nothing.
pub const CIPHER: &str = "aead rfc4106(gcm(aes)) 0x7777777777777777777777777777777777777777 128";

pub fn policies(site: &Site, node: &SiteNode, own: &SiteStack, setup: &mut Setup) {
    let (mode, pods, nodes) = match site.preset.transport {
        Transport::IpsecPods => ("tunnel", true, false),
        Transport::IpsecAll => ("tunnel", true, true),
        Transport::IpsecVxlan => ("transport", false, true),
        _ => return,
    };
    let covered = |stack: &SiteStack| -> Vec<IpNet> {
        let ranges = stack.ranges.iter().copied().filter(|_| pods);
        ranges.chain(nodes.then(|| stack.primary.into())).collect()
    };
    if own.family == Family::V6 {
        // Neighbour discovery must work before ESP can.
        for kind in [135, 136] {
            for direction in ["in", "out"] {
                setup.ip(format!(
                    "xfrm policy add src ::/0 dst ::/0 proto ipv6-icmp type {kind} dir {direction} priority 1"
                ));
            }
        }
    }
    for (peer, theirs) in site.peers(node, own.family) {
        let outward = (node, own, peer, theirs, &["out"][..]);
        let inward = (peer, theirs, node, own, &["in", "fwd"][..]);
        for (sender, from, receiver, to, directions) in [outward, inward] {
            let spi =
                by_family(own.family, 0x4_0000, 0x6_0000) + (sender.index << 8) + receiver.index;
            let ends = format!("src {} dst {} proto esp", from.primary, to.primary);
            setup.ip(format!("xfrm state add {ends} spi {spi} reqid 11 mode {mode} {CIPHER}"));
            for source in covered(from) {
                for destination in covered(to) {
                    for direction in directions {
                        setup.ip(format!(
                            "xfrm policy add src {source} dst {destination} dir {direction} priority 100 \
                             tmpl {ends} reqid 11 mode {mode}"
                        ));
                    }
                }
            }
        }
    }
}
