apiVersion: v2
name: weir
description: Services, network policy and node-local redirects in eBPF, in the place of kube-proxy
type: application
version: 0.1.0
appVersion: "0.1.0"
keywords: [networking, kube-proxy, network-policy, ebpf]
