# A cluster with no IPv4 at all.
apiVersion: v1
kind: Node
metadata: {name: node-a}
spec: {podCIDR: "fd00:10:244:1::/64"}
status: {addresses: [{type: InternalIP, address: "fd00:172:18::11"}]}
---
apiVersion: v1
kind: Node
metadata: {name: node-b}
spec: {podCIDR: "fd00:10:244:2::/64"}
status: {addresses: [{type: InternalIP, address: "fd00:172:18::12"}]}
---
apiVersion: v1
kind: Pod
metadata: {name: client}
spec: {nodeName: node-a, containers: [{name: app, image: app}]}
status: {phase: Running, podIP: "fd00:10:244:1::11", conditions: [{type: Ready, status: "True"}]}
---
apiVersion: v1
kind: Pod
metadata: {name: web, labels: {app: web}}
spec: {nodeName: node-b, containers: [{name: app, image: app}]}
status: {phase: Running, podIP: "fd00:10:244:2::10", conditions: [{type: Ready, status: "True"}]}
---
apiVersion: v1
kind: Service
metadata: {name: web}
spec:
  type: LoadBalancer
  clusterIP: "fd00:10:96::20"
  selector: {app: web}
  ports:
    - {name: tcp, port: 80, targetPort: 8080, nodePort: 30080}
    - {name: udp, port: 53, targetPort: 5353, protocol: UDP}
  loadBalancerSourceRanges: ["2001:db8:77::/64"]
status: {loadBalancer: {ingress: [{ip: "2001:db8:150::150"}]}}
---
apiVersion: weir.dev/v1alpha1
kind: FlowTest
metadata: {name: ipv6-only}
flows:
  - {from: default/client, to: "svc:default/web:80", expect: allow, pods: [default/web]}
  - {from: "node:node-a", to: "svc:default/web:53/udp", expect: allow, pods: [default/web]}
  - {from: "2001:db8:79::10", to: "node:node-a:30080", expect: allow, pods: [default/web]}
  - {from: "2001:db8:77::10", to: "[2001:db8:150::150]:80", expect: allow, pods: [default/web]}
  - {from: "2001:db8:79::10", to: "[2001:db8:150::150]:80", expect: drop, reason: source-range}
