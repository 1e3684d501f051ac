# An audited policy is enforced as if it were absent, whether it would close something or open it. A namespace
# audits its own NetworkPolicies, and never a cluster-wide policy.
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
kind: Namespace
metadata: {name: trial, annotations: {weir.dev/audit: "true"}}
---
apiVersion: v1
kind: Pod
metadata: {name: client, namespace: shop, labels: {app: client}}
spec:
  nodeName: node-a
  containers: [{name: main, image: app, ports: [{containerPort: 8080}]}]
status: {phase: Running, podIP: 10.244.1.10, conditions: [{type: Ready, status: "True"}]}
---
apiVersion: v1
kind: Pod
metadata: {name: web, namespace: shop, labels: {app: web}}
spec:
  nodeName: node-b
  containers: [{name: main, image: app, ports: [{containerPort: 8080}]}]
status: {phase: Running, podIP: 10.244.2.10, conditions: [{type: Ready, status: "True"}]}
---
apiVersion: v1
kind: Pod
metadata: {name: db, namespace: shop, labels: {app: db}}
spec:
  nodeName: node-a
  containers: [{name: main, image: app, ports: [{containerPort: 8080}]}]
status: {phase: Running, podIP: 10.244.1.11, conditions: [{type: Ready, status: "True"}]}
---
apiVersion: v1
kind: Pod
metadata: {name: app, namespace: trial, labels: {app: app}}
spec:
  nodeName: node-b
  containers: [{name: main, image: app, ports: [{containerPort: 8080}]}]
status: {phase: Running, podIP: 10.244.2.11, conditions: [{type: Ready, status: "True"}]}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: shut-web, namespace: shop, annotations: {weir.dev/audit: "true"}}
spec:
  podSelector: {matchLabels: {app: web}}
  policyTypes: [Ingress]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: shut-db, namespace: shop}
spec:
  podSelector: {matchLabels: {app: db}}
  policyTypes: [Ingress]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: open-db, namespace: shop, annotations: {weir.dev/audit: "true"}}
spec:
  podSelector: {matchLabels: {app: db}}
  ingress: [{from: [{podSelector: {matchLabels: {app: web}}}]}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: shut-all, namespace: trial}
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
---
apiVersion: policy.networking.k8s.io/v1alpha2
kind: ClusterNetworkPolicy
metadata: {name: guard-trial}
spec:
  tier: Baseline
  priority: 10
  subject: {namespaces: {matchLabels: {kubernetes.io/metadata.name: trial}}}
  ingress:
    - action: Deny
      from: [{pods: {podSelector: {matchLabels: {app: db}}}}]
---
apiVersion: policy.networking.k8s.io/v1alpha2
kind: ClusterNetworkPolicy
metadata: {name: ground-client, annotations: {weir.dev/audit: "true"}}
spec:
  tier: Admin
  priority: 10
  subject: {pods: {podSelector: {matchLabels: {app: client}}}}
  egress:
    - action: Deny
      to: [{networks: [203.0.113.0/24]}]
---
apiVersion: weir.dev/v1alpha1
kind: FlowTest
metadata: {name: audit}
flows:
  - {from: shop/client, to: "shop/web:8080", expect: allow}
  - {from: shop/web, to: "shop/db:8080", expect: drop, reason: ingress-policy}
  - {from: shop/client, to: "shop/db:8080", expect: drop, reason: ingress-policy}
  - {from: shop/client, to: "trial/app:8080", expect: allow}
  - {from: trial/app, to: "shop/client:8080", expect: allow}
  - {from: shop/db, to: "trial/app:8080", expect: drop, reason: ingress-policy}
  - {from: shop/client, to: "203.0.113.5:443", expect: allow}
