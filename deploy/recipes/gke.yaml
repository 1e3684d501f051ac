# For GKE Standard without Dataplane V2, and nodes like its own. See docs/install.md.
# The node starts kube-proxy itself, so that stays.
services: pods
cni:
  binDir: /home/kubernetes/bin
# Systemd has mounted one.
mountBpffs: false
