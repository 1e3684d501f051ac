# Each backend of a Service is judged apart, by the client's egress and by its own ingress. A pick that is denied
# is not tried again, so a client that may reach only some of them fails now and then.
apiVersion: v1
kind: Node
metadata: {name: node-a}
spec: {podCIDR: 10.244.1.0/24, podCIDRs: [10.244.1.0/24]}
status:
  addresses: [{type: InternalIP, address: 172.18.0.11}]
---
apiVersion: v1
kind: Node
metadata: {name: node-b}
spec: {podCIDR: 10.244.2.0/24, podCIDRs: [10.244.2.0/24]}
status:
  addresses: [{type: InternalIP, address: 172.18.0.12}]
---
apiVersion: v1
kind: Namespace
metadata: {name: shop}
---
apiVersion: v1
kind: Pod
metadata: {name: web-stable, namespace: shop, labels: {app: web, track: stable}}
spec:
  nodeName: node-a
  containers: [{name: main, image: app, ports: [{containerPort: 8080}]}]
status: {phase: Running, podIP: 10.244.1.10, conditions: [{type: Ready, status: "True"}]}
---
apiVersion: v1
kind: Pod
metadata: {name: web-canary, namespace: shop, labels: {app: web, track: canary}}
spec:
  nodeName: node-b
  containers: [{name: main, image: app, ports: [{containerPort: 8080}]}]
status: {phase: Running, podIP: 10.244.2.10, conditions: [{type: Ready, status: "True"}]}
---
apiVersion: v1
kind: Pod
metadata: {name: tester, namespace: shop, labels: {role: tester}}
spec:
  nodeName: node-a
  containers: [{name: main, image: app, ports: [{containerPort: 8080}]}]
status: {phase: Running, podIP: 10.244.1.20, conditions: [{type: Ready, status: "True"}]}
---
apiVersion: v1
kind: Pod
metadata: {name: customer, namespace: shop, labels: {role: customer}}
spec:
  nodeName: node-b
  containers: [{name: main, image: app, ports: [{containerPort: 8080}]}]
status: {phase: Running, podIP: 10.244.2.20, conditions: [{type: Ready, status: "True"}]}
---
apiVersion: v1
kind: Pod
metadata: {name: careful, namespace: shop, labels: {role: tester, picks: stable}}
spec:
  nodeName: node-a
  containers: [{name: main, image: app, ports: [{containerPort: 8080}]}]
status: {phase: Running, podIP: 10.244.1.21, conditions: [{type: Ready, status: "True"}]}
---
apiVersion: v1
kind: Pod
metadata: {name: daring, namespace: shop, labels: {role: customer, picks: canary}}
spec:
  nodeName: node-b
  containers: [{name: main, image: app, ports: [{containerPort: 8080}]}]
status: {phase: Running, podIP: 10.244.2.21, conditions: [{type: Ready, status: "True"}]}
---
apiVersion: v1
kind: Service
metadata: {name: web, namespace: shop}
spec:
  clusterIP: 10.96.1.1
  selector: {app: web}
  ports: [{port: 80, targetPort: 8080}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: canary-for-testers, namespace: shop}
spec:
  podSelector: {matchLabels: {track: canary}}
  ingress: [{from: [{podSelector: {matchLabels: {role: tester}}}]}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: only-stable, namespace: shop}
spec:
  podSelector: {matchLabels: {picks: stable}}
  policyTypes: [Egress]
  egress: [{to: [{podSelector: {matchLabels: {track: stable}}}]}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: only-canary, namespace: shop}
spec:
  podSelector: {matchLabels: {picks: canary}}
  policyTypes: [Egress]
  egress: [{to: [{podSelector: {matchLabels: {track: canary}}}]}]
---
apiVersion: weir.dev/v1alpha1
kind: FlowTest
metadata: {name: partly-allowed}
flows:
  - {from: shop/tester, to: "svc:shop/web:80", expect: allow, pods: [shop/web-canary, shop/web-stable]}
  - {from: shop/customer, to: "svc:shop/web:80", expect: partial, reason: ingress-policy}
  - {from: shop/customer, to: "shop/web-stable:8080", expect: allow}
  - {from: shop/customer, to: "shop/web-canary:8080", expect: drop, reason: ingress-policy}
  - {from: shop/careful, to: "svc:shop/web:80", expect: partial, reason: egress-policy}
  # Egress stops it from one backend, and ingress from the other.
  - {from: shop/daring, to: "svc:shop/web:80", expect: drop, reason: egress-policy}
  # The canary cannot be shut off from its own node, only from the other.
  - {from: "node:node-b", to: "svc:shop/web:80", expect: allow}
  - {from: "node:node-a", to: "svc:shop/web:80", expect: partial, reason: ingress-policy}
