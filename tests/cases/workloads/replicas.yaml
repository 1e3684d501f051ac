# A workload that calls itself means another replica, and a headless Service stands for its pods.
# Every pod is open on port 7000 to its namespace, and only the first of the ring on 7001.
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: ring, namespace: shop}
spec:
  replicas: 3
  selector: {matchLabels: {app: ring}}
  template:
    metadata: {labels: {app: ring}}
    spec: {containers: [{name: main, image: app}]}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: solo, namespace: shop}
spec:
  replicas: 1
  selector: {matchLabels: {app: solo}}
  template:
    metadata: {labels: {app: solo}}
    spec: {containers: [{name: main, image: app}]}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: pair, namespace: shop}
spec:
  replicas: 2
  selector: {matchLabels: {app: pair}}
  template:
    metadata: {labels: {app: pair}}
    spec: {containers: [{name: main, image: app}]}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: single, namespace: shop}
spec:
  replicas: 1
  selector: {matchLabels: {app: single}}
  template:
    metadata: {labels: {app: single}}
    spec: {containers: [{name: main, image: app}]}
---
apiVersion: v1
kind: Service
metadata: {name: ring, namespace: shop}
spec: {clusterIP: None, selector: {app: ring}, ports: [{port: 7000}]}
---
apiVersion: v1
kind: Service
metadata: {name: pair, namespace: shop}
spec: {clusterIP: None, selector: {app: pair}, ports: [{port: 80, targetPort: 7000}]}
---
apiVersion: v1
kind: Service
metadata: {name: single, namespace: shop}
spec: {clusterIP: None, selector: {app: single}, ports: [{port: 7000, protocol: UDP}]}
---
apiVersion: v1
kind: Service
metadata: {name: nobody, namespace: shop}
spec: {clusterIP: None, selector: {app: nobody}, ports: [{port: 7000}]}
---
apiVersion: v1
kind: Service
metadata: {name: front, namespace: shop}
spec: {clusterIP: 10.96.0.10, selector: {app: ring}, ports: [{port: 80, targetPort: 7000}]}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: all, namespace: shop}
spec:
  podSelector: {}
  ingress: [{from: [{podSelector: {}}], ports: [{port: 7000}]}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: leader, namespace: shop}
spec:
  podSelector: {matchLabels: {apps.kubernetes.io/pod-index: "0"}}
  ingress: [{from: [{podSelector: {}}], ports: [{port: 7001}]}]
---
apiVersion: weir.dev/v1alpha1
kind: FlowTest
metadata: {name: replicas}
flows:
  - {from: shop/ring, to: "shop/ring:7000", expect: allow, pods: [shop/ring-1]}
  - {from: shop/ring, to: "shop/ring:9", expect: drop, reason: ingress-policy}
  - {from: shop/ring, to: "shop/ring-0:9", expect: drop}
  - {from: shop/ring-2, to: "shop/ring-2:9", expect: allow}
  - {from: shop/ring-2, to: "shop/ring-0:7001", expect: allow}
  - {from: shop/ring-0, to: "shop/ring-2:7001", expect: drop}
  - {from: shop/pair, to: "shop/pair:7000", expect: allow, pods: [shop/pair]}
  - {from: shop/pair, to: "shop/pair:9", expect: drop}
  - {from: shop/single, to: "shop/single:7000", expect: allow}
  - {from: shop/single, to: "shop/single:9", expect: drop}
  - {from: shop/solo, to: "shop/solo:7001", expect: drop}
  - {from: shop/pair, to: "svc:shop/ring", expect: allow, pods: [shop/ring-0, shop/ring-1, shop/ring-2]}
  - {from: shop/pair, to: "svc:shop/ring:7001", expect: partial, pods: [shop/ring]}
  - {from: shop/ring, to: "svc:shop/ring:9", expect: drop, pods: [shop/ring-1, shop/ring-2]}
  - {from: shop/pair, to: "svc:shop/pair:9", expect: drop}
  - {from: shop/single, to: "svc:shop/single", expect: drop}
  - {from: shop/ring, to: "svc:shop/pair:80", expect: drop}
  - {from: shop/ring, to: "svc:shop/pair:7000", expect: allow, pods: [shop/pair]}
  - {from: shop/ring, to: "svc:shop/nobody", expect: reject, reason: no-endpoints}
  - {from: shop/pair, to: "svc:shop/front", expect: allow, pods: [shop/ring]}
