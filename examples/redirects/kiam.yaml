# An agent on each node answers for the cloud's metadata service, and calls the real one itself.
# It names a real metadata address, so it is for the model alone: the lab refuses to send there.
#   weir test -f examples/redirects/kiam.yaml
apiVersion: cilium.io/v2
kind: CiliumLocalRedirectPolicy
metadata: {name: kiam, namespace: kube-system}
spec:
  skipRedirectFromBackend: true
  redirectFrontend:
    addressMatcher:
      ip: 169.254.169.254
      toPorts: [{port: "80", protocol: TCP}]
  redirectBackend:
    localEndpointSelector: {matchLabels: {app: kiam-agent}}
    toPorts: [{port: "8181", protocol: TCP}]
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: kiam-agent, namespace: kube-system}
spec:
  selector: {matchLabels: {app: kiam-agent}}
  template:
    metadata: {labels: {app: kiam-agent}}
    spec:
      hostNetwork: true
      containers: [{name: main, image: kiam, ports: [{containerPort: 8181}]}]
---
apiVersion: v1
kind: Node
metadata: {name: node-a}
status: {addresses: [{type: InternalIP, address: 192.168.10.11}]}
---
apiVersion: v1
kind: Pod
metadata: {name: web, namespace: shop}
spec: {nodeName: node-a, containers: [{name: main, image: web}]}
---
apiVersion: weir.dev/v1alpha1
kind: FlowTest
metadata: {name: kiam}
flows:
  - {from: shop/web, to: "169.254.169.254:80", expect: allow, addresses: ["192.168.10.11:8181"]}
  - {from: "node:node-a", to: "169.254.169.254:80", expect: allow, addresses: ["192.168.10.11:8181"]}
  - {from: kube-system/kiam-agent, to: "169.254.169.254:80", expect: allow, addresses: ["169.254.169.254:80"]}
