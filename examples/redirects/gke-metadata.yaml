# A hostNetwork server that listens on a second link-local address, as GKE's metadata server does.
# It names real metadata addresses, so it is for the model alone: the lab refuses to send there.
#   weir test -f examples/redirects/gke-metadata.yaml
apiVersion: weir.dev/v1alpha1
kind: LocalRedirectPolicy
metadata: {name: metadata, namespace: kube-system}
spec:
  skipRedirectFromBackend: true
  redirectFrontend:
    addressMatcher:
      ip: 169.254.169.254
      toPorts: [{port: "80", protocol: TCP}]
  redirectBackend:
    localEndpointSelector: {matchLabels: {k8s-app: gke-metadata-server}}
    toIP: 169.254.169.252
    toPorts: [{port: "988", protocol: TCP}]
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: gke-metadata-server, namespace: kube-system}
spec:
  selector: {matchLabels: {k8s-app: gke-metadata-server}}
  template:
    metadata: {labels: {k8s-app: gke-metadata-server}}
    spec:
      hostNetwork: true
      containers: [{name: main, image: metadata-server, ports: [{containerPort: 988}]}]
---
apiVersion: v1
kind: Node
metadata:
  name: node-a
  # For offline commands only. The agent asks the kernel.
  annotations: {weir.dev/local-addresses: 169.254.169.252}
status: {addresses: [{type: InternalIP, address: 192.168.10.11}]}
---
apiVersion: v1
kind: Pod
metadata: {name: web, namespace: shop}
spec: {nodeName: node-a, containers: [{name: main, image: web}]}
---
apiVersion: weir.dev/v1alpha1
kind: FlowTest
metadata: {name: with-the-range}
redirectToIPRange: [169.254.169.252/32]
flows:
  - from: shop/web
    to: 169.254.169.254:80
    expect: allow
    pods: [kube-system/gke-metadata-server]
    addresses: ["169.254.169.252:988"]
  - {from: kube-system/gke-metadata-server, to: "169.254.169.254:80", expect: allow, addresses: ["169.254.169.254:80"]}
---
apiVersion: weir.dev/v1alpha1
kind: FlowTest
metadata: {name: without-the-range}
flows:
  - {from: shop/web, to: "169.254.169.254:80", expect: allow, addresses: ["169.254.169.254:80"]}
