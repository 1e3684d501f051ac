# A DNS cache on each node takes the queries for cluster DNS, and asks it through a second Service.
#   weir test -f examples/redirects/node-local-dns.yaml
apiVersion: weir.dev/v1alpha1
kind: LocalRedirectPolicy
metadata: {name: dns-cache, namespace: kube-system}
spec:
  redirectFrontend:
    serviceMatcher: {serviceName: kube-dns, namespace: kube-system}
  redirectBackend:
    localEndpointSelector: {matchLabels: {k8s-app: dns-cache}}
    toPorts:
      - {name: dns, port: "53", protocol: UDP}
      - {name: dns-tcp, port: "53", protocol: TCP}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: dns-cache, namespace: kube-system}
spec:
  selector: {matchLabels: {k8s-app: dns-cache}}
  template:
    metadata: {labels: {k8s-app: dns-cache}}
    spec: {containers: [{name: main, image: dns-cache}]}
---
apiVersion: v1
kind: Service
metadata: {name: kube-dns-upstream, namespace: kube-system}
spec:
  selector: {k8s-app: kube-dns}
  ports: [{name: dns, port: 53, protocol: UDP}, {name: dns-tcp, port: 53}]
---
# The rest is what a cluster already has.
apiVersion: v1
kind: Service
metadata: {name: kube-dns, namespace: kube-system}
spec:
  clusterIP: 10.96.0.10
  selector: {k8s-app: kube-dns}
  ports: [{name: dns, port: 53, protocol: UDP}, {name: dns-tcp, port: 53}, {name: metrics, port: 9153}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: coredns, namespace: kube-system}
spec:
  selector: {matchLabels: {k8s-app: kube-dns}}
  template:
    metadata: {labels: {k8s-app: kube-dns}}
    spec: {containers: [{name: main, image: coredns}]}
---
apiVersion: v1
kind: Pod
metadata: {name: web, namespace: shop}
spec: {containers: [{name: main, image: web}]}
---
apiVersion: weir.dev/v1alpha1
kind: FlowTest
metadata: {name: node-local-dns}
flows:
  - {from: shop/web, to: "10.96.0.10:53/udp", expect: allow, pods: [kube-system/dns-cache]}
  - {from: shop/web, to: "10.96.0.10:53/tcp", expect: allow, pods: [kube-system/dns-cache]}
  - {from: shop/web, to: "10.96.0.10:9153", expect: allow, pods: [kube-system/coredns]}
  - {from: kube-system/dns-cache, to: "svc:kube-system/kube-dns-upstream:53/udp", expect: allow, pods: [kube-system/coredns]}
