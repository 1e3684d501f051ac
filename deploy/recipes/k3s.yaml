# For k3s started with --disable-kube-proxy --disable-network-policy. See docs/install.md.
clusterCIDR: [10.42.0.0/16]
cni:
  confDir: /var/lib/rancher/k3s/agent/etc/cni/net.d
  binDir: /var/lib/rancher/k3s/data/cni
