apiVersion: v1
kind: Node
metadata: {name: node-a}
status: {addresses: [{type: InternalIP, address: 172.18.0.11}]}
---
apiVersion: v1
kind: Pod
metadata: {name: web-1, labels: {app: web}}
spec: {nodeName: node-a, containers: [{name: app, image: app}]}
status: {podIP: 10.244.1.10, conditions: [{type: Ready, status: "True"}]}
---
apiVersion: v1
kind: Pod
metadata: {name: web-2, labels: {app: web}}
spec: {nodeName: node-a, containers: [{name: app, image: app}]}
status: {podIP: 10.244.1.11, conditions: [{type: Ready, status: "False"}]}
---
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
