# A load balancer at 192.168.77.150:80 that admits two office networks and is silent to everyone else.
apiVersion: v1
kind: Service
metadata: {name: web}
spec:
  type: LoadBalancer
  clusterIP: 10.96.0.20
  selector: {app: web}
  ports:
    - {port: 80, targetPort: 8080, nodePort: 30080}
  loadBalancerSourceRanges:
    - 192.168.77.0/24
    - 192.168.78.0/24
status:
  loadBalancer:
    ingress:
      - ip: 192.168.77.150
---
apiVersion: v1
kind: Pod
metadata: {name: web-1, labels: {app: web}}
spec:
  nodeName: node-a
  containers: [{name: web, image: nginx}]
status: {podIP: 10.244.1.10}
---
apiVersion: v1
kind: Pod
metadata: {name: web-2, labels: {app: web}}
spec:
  nodeName: node-b
  containers: [{name: web, image: nginx}]
status: {podIP: 10.244.2.10}
---
apiVersion: v1
kind: Pod
metadata: {name: client}
spec:
  nodeName: node-a
  containers: [{name: shell, image: busybox}]
status: {podIP: 10.244.1.11}
---
apiVersion: v1
kind: Node
metadata: {name: node-a}
spec: {podCIDR: 10.244.1.0/24}
status:
  addresses: [{type: InternalIP, address: 172.18.0.11}]
---
apiVersion: v1
kind: Node
metadata: {name: node-b}
spec: {podCIDR: 10.244.2.0/24}
status:
  addresses: [{type: InternalIP, address: 172.18.0.12}]
---
apiVersion: weir.dev/v1alpha1
kind: FlowTest
metadata: {name: offices-only}
flows:
  - {from: 192.168.77.10, to: "192.168.77.150:80", expect: allow, pods: [default/web-1, default/web-2]}
  - {from: 192.168.78.10, to: "192.168.77.150:80", expect: allow}
  - {from: 192.168.79.10, to: "192.168.77.150:80", expect: drop, reason: source-range}
  # The ranges bind pods too.
  - {from: default/client, to: "192.168.77.150:80", expect: drop, reason: source-range}
  # They guard the load balancer's address alone: the cluster IP and the node port stay open.
  - {from: default/client, to: "svc:default/web:80", expect: allow}
  - {from: 192.168.79.10, to: "node:node-a:30080", expect: allow}
