# A chart with a slip: the policy names the Service's port, where it must name the pod's.
#   weir explain -f examples/policy.yaml --from shop/web --to svc:shop/db:5432
apiVersion: apps/v1
kind: Deployment
metadata: {name: web, namespace: shop}
spec:
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec: {containers: [{name: main, image: web}]}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: db, namespace: shop}
spec:
  selector: {matchLabels: {app: db}}
  template:
    metadata: {labels: {app: db}}
    spec: {containers: [{name: main, image: db, ports: [{name: sql, containerPort: 6432}]}]}
---
apiVersion: v1
kind: Service
metadata: {name: db, namespace: shop}
spec:
  selector: {app: db}
  ports: [{port: 5432, targetPort: sql}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: db, namespace: shop}
spec:
  podSelector: {matchLabels: {app: db}}
  ingress:
    - from:
        - podSelector: {matchLabels: {app: web}}
      ports:
        - port: 5432
---
apiVersion: weir.dev/v1alpha1
kind: FlowTest
metadata: {name: the-rule-names-the-wrong-port}
flows:
  - {from: shop/web, to: "svc:shop/db:5432", expect: drop, reason: ingress-policy}
