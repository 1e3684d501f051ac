# A hostPort leads to its pod. The client's egress policy sees the node's address and the hostPort.
# The pod's ingress policy sees the client's own address and the container's port.
apiVersion: v1
kind: Node
metadata: {name: node-a}
spec: {podCIDR: 10.244.1.0/24}
status: {addresses: [{type: InternalIP, address: 172.18.0.11}, {type: ExternalIP, address: 172.18.1.11}]}
---
apiVersion: v1
kind: Node
metadata: {name: node-b}
spec: {podCIDR: 10.244.2.0/24}
status: {addresses: [{type: InternalIP, address: 172.18.0.12}]}
---
apiVersion: v1
kind: Pod
metadata: {name: near, namespace: shop, labels: {app: friend}}
spec: {nodeName: node-a, containers: [{name: main, image: app}]}
---
apiVersion: v1
kind: Pod
metadata: {name: far, namespace: shop, labels: {app: far}}
spec: {nodeName: node-b, containers: [{name: main, image: app}]}
---
apiVersion: v1
kind: Pod
metadata: {name: stranger, namespace: shop, labels: {app: stranger}}
spec: {nodeName: node-a, containers: [{name: main, image: app}]}
---
apiVersion: v1
kind: Pod
metadata: {name: by-label, namespace: shop, labels: {app: by-label}}
spec: {nodeName: node-a, containers: [{name: main, image: app}]}
---
apiVersion: v1
kind: Pod
metadata: {name: by-block, namespace: shop, labels: {app: by-block}}
spec: {nodeName: node-a, containers: [{name: main, image: app}]}
---
apiVersion: v1
kind: Pod
metadata: {name: gate, namespace: shop, labels: {app: gate}}
spec:
  nodeName: node-a
  containers:
    - name: main
      image: app
      ports:
        - {containerPort: 8080, hostPort: 80}
        - {containerPort: 8053, hostPort: 53, protocol: UDP}
        - {containerPort: 9090, hostPort: 90}
        - {containerPort: 8080, hostPort: 81, hostIP: 172.18.1.11}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: gate, namespace: shop}
spec:
  podSelector: {matchLabels: {app: gate}}
  ingress:
    - from:
        - podSelector: {matchExpressions: [{key: app, operator: NotIn, values: [stranger]}]}
        - ipBlock: {cidr: 192.168.77.0/24}
      ports: [{port: 8080}, {port: 8053, protocol: UDP}, {port: 90}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: by-label, namespace: shop}
spec:
  podSelector: {matchLabels: {app: by-label}}
  policyTypes: [Egress]
  egress: [{to: [{podSelector: {matchLabels: {app: gate}}}]}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: by-block, namespace: shop}
spec:
  podSelector: {matchLabels: {app: by-block}}
  policyTypes: [Egress]
  egress: [{to: [{ipBlock: {cidr: 172.18.0.11/32}}], ports: [{port: 80}]}]
---
apiVersion: weir.dev/v1alpha1
kind: FlowTest
metadata: {name: host-ports}
flows:
  - {from: 192.168.77.10, to: "node:node-a:80", expect: allow, pods: [shop/gate]}
  - {from: 192.168.77.10, to: "node:node-a:80", via: node-b, expect: allow, pods: [shop/gate]}
  - {from: 192.168.77.10, to: "node:node-a:53/udp", expect: allow, pods: [shop/gate]}
  - {from: 192.168.77.10, to: "node:node-a:53", expect: allow, pods: []}
  - {from: 192.168.77.10, to: "node:node-b:80", expect: allow, pods: []}
  - {from: 192.168.77.10, to: "node:node-a:90", expect: drop, reason: ingress-policy}
  - {from: 192.168.77.10, to: "172.18.1.11:81", expect: allow, pods: [shop/gate]}
  - {from: 192.168.77.10, to: "172.18.0.11:81", expect: allow, pods: []}
  - {from: 192.168.79.10, to: "node:node-a:80", expect: drop, reason: ingress-policy}
  - {from: shop/near, to: "node:node-a:80", expect: allow, pods: [shop/gate]}
  - {from: shop/far, to: "node:node-a:80", expect: allow, pods: [shop/gate]}
  - {from: shop/stranger, to: "node:node-a:80", expect: drop, reason: ingress-policy}
  - {from: shop/by-label, to: "node:node-a:80", expect: drop, reason: egress-policy}
  - {from: shop/by-block, to: "node:node-a:80", expect: allow, pods: [shop/gate]}
  - {from: shop/gate, to: "node:node-a:80", expect: drop} # masqueraded, so no selector matches
  - {from: "node:node-a", to: "node:node-a:90", expect: allow, pods: [shop/gate]}
  - {from: "node:node-a", to: "127.0.0.1:90", expect: allow, pods: [shop/gate]}
  - {from: "node:node-b", to: "node:node-a:80", expect: drop, reason: ingress-policy}
