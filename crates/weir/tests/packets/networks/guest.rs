//! The networks that need IPIP, ESP, WireGuard, bonds or VLANs. This is a test target of its own, which
//! `./dev kernel` runs in a guest and `./dev test` does not.

mod late_ipsec;
mod suite;
mod tunnel_guard;

suite::networks! {
    flannel_ipip,
    flannel_wireguard,
    flannel_ipsec,
    ipsec_tunnel,
    ipsec_transport,
    calico_ipip,
    bond_vlan,
}
