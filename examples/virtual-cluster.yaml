# Two virtual clusters on one host, and the flows that they need. `release` marks a control plane's
# pods and `managed-by` its tenant's. This writes their policies:
#
#   weir isolate tenant-a tenant-b --group-by release --group-by managed-by -f virtual-cluster.yaml
apiVersion: v1
kind: Service
metadata: {name: kubernetes, namespace: default}
spec: {clusterIP: 10.96.0.1, ports: [{name: https, port: 443, targetPort: 6443}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: kubernetes, namespace: default, labels: {kubernetes.io/service-name: kubernetes}}
addressType: IPv4
ports: [{name: https, port: 6443}]
endpoints: [{addresses: [192.168.50.10]}]
---
apiVersion: v1
kind: Service
metadata: {name: kube-dns, namespace: kube-system}
spec:
  selector: {k8s-app: kube-dns}
  ports: [{name: dns, port: 53, protocol: UDP}, {name: dns-tcp, port: 53}]
---
apiVersion: v1
kind: Pod
metadata: {name: coredns, namespace: kube-system, labels: {k8s-app: kube-dns}}
spec: {containers: [{name: main, image: app, ports: [{containerPort: 53, protocol: UDP}]}]}
---
apiVersion: v1
kind: Pod
metadata: {name: metrics, namespace: kube-system, labels: {k8s-app: metrics}}
spec: {containers: [{name: main, image: app, ports: [{containerPort: 10250}]}]}
---
apiVersion: v1
kind: Pod
metadata: {name: api, namespace: tenant-a, labels: {release: a, app: api}}
spec: {containers: [{name: main, image: app, ports: [{containerPort: 8443}]}]}
---
apiVersion: v1
kind: Pod
metadata: {name: etcd, namespace: tenant-a, labels: {release: a, app: etcd}}
spec: {containers: [{name: main, image: app, ports: [{containerPort: 2379}]}]}
---
apiVersion: v1
kind: Pod
metadata: {name: web, namespace: tenant-a, labels: {managed-by: a, app: web}}
spec: {containers: [{name: main, image: app, ports: [{containerPort: 8080}]}]}
---
apiVersion: v1
kind: Service
metadata: {name: api, namespace: tenant-a}
spec: {selector: {app: api}, ports: [{port: 443, targetPort: 8443}]}
---
apiVersion: v1
kind: Pod
metadata: {name: api, namespace: tenant-b, labels: {release: b, app: api}}
spec: {containers: [{name: main, image: app, ports: [{containerPort: 8443}]}]}
---
apiVersion: v1
kind: Pod
metadata: {name: etcd, namespace: tenant-b, labels: {release: b, app: etcd}}
spec: {containers: [{name: main, image: app, ports: [{containerPort: 2379}]}]}
---
apiVersion: v1
kind: Pod
metadata: {name: web, namespace: tenant-b, labels: {managed-by: b, app: web}}
spec: {containers: [{name: main, image: app, ports: [{containerPort: 8080}]}]}
---
apiVersion: v1
kind: Service
metadata: {name: api, namespace: tenant-b}
spec: {selector: {app: api}, ports: [{port: 443, targetPort: 8443}]}
---
apiVersion: weir.dev/v1alpha1
kind: FlowTest
metadata: {name: tenants}
flows:
  - {from: tenant-a/api, to: "tenant-a/etcd:2379", expect: allow}
  - {from: tenant-a/api, to: "tenant-a/web:8080", expect: allow}
  - {from: tenant-a/api, to: "svc:default/kubernetes:443", expect: allow}
  - {from: tenant-a/web, to: "svc:tenant-a/api:443", expect: allow}
  - {from: tenant-a/web, to: "tenant-a/etcd:2379", expect: drop}
  - {from: tenant-a/web, to: "svc:tenant-b/api:443", expect: drop}
  - {from: tenant-a/api, to: "kube-system/metrics:10250", expect: drop}
  - {from: tenant-b/api, to: "tenant-b/etcd:2379", expect: allow}
  - {from: tenant-b/api, to: "tenant-b/web:8080", expect: allow}
  - {from: tenant-b/api, to: "svc:default/kubernetes:443", expect: allow}
  - {from: tenant-b/web, to: "svc:tenant-b/api:443", expect: allow}
  - {from: tenant-b/web, to: "tenant-b/etcd:2379", expect: drop}
  - {from: tenant-b/web, to: "svc:tenant-a/api:443", expect: drop}
  - {from: tenant-b/api, to: "kube-system/metrics:10250", expect: drop}
