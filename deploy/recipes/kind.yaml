# For a kind cluster named `kind`, made with `networking: {kubeProxyMode: none}`. See docs/install.md.
apiServer:
  host: kind-control-plane
image:
  pullPolicy: Never
