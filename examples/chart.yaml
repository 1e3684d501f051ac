# Manifests as `helm template` prints them, with no nodes, pods or addresses. Weir makes those up.
apiVersion: apps/v1
kind: Deployment
metadata: {name: frontend, namespace: shop}
spec:
  selector: {matchLabels: {app: frontend}}
  template:
    metadata: {labels: {app: frontend}}
    spec:
      containers: [{name: frontend, image: nginx}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: api, namespace: shop}
spec:
  selector: {matchLabels: {app: api}}
  template:
    metadata: {labels: {app: api}}
    spec:
      containers:
        - name: api
          image: nginx
          ports: [{name: http, containerPort: 8080}]
---
apiVersion: v1
kind: Service
metadata: {name: api, namespace: shop}
spec:
  selector: {app: api}
  ports: [{port: 80, targetPort: http}]
---
apiVersion: weir.dev/v1alpha1
kind: FlowTest
metadata: {name: shop}
flows:
  - {from: shop/frontend, to: "svc:shop/api:80", expect: allow, pods: [shop/api]}
  # The container's port is not the Service's.
  - {from: shop/frontend, to: "svc:shop/api:8080", expect: reject, reason: no-such-port}
