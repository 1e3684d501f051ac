//! Weir on its defaults in real networks, with kube-proxy as the control. Those that need more of the
//! kernel than most machines that build Weir have are in `guest.rs`.

mod suite;

suite::networks! {
    kindnet,
    flannel_vxlan,
    calico_vxlan,
    canal,
    aws,
    azure,
    gke,
    bridge_ipmasq,
    encap_route,
    host_port,
    metallb,
    kube_vip,
    k3s_servicelb,
    tailscale,
    node_local_dns,
    ufw,
    ufw_legacy,
    firewalld,
    lan_in_service_cidr,
    private_public,
    second_card,
    several_addresses,
}
