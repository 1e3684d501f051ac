apiVersion: v1
kind: List
items:
  - {apiVersion: v1, kind: Node, metadata: {name: a}, spec: {podCIDR: 10.244.1.0/24},
     status: {addresses: [{type: InternalIP, address: 172.18.0.1}]}}
  - {apiVersion: v1, kind: Node, metadata: {name: b, labels: {role: edge}}, spec: {podCIDR: 10.244.2.0/24},
     status: {addresses: [{type: InternalIP, address: 172.18.0.2}, {type: ExternalIP, address: 198.51.100.2}]}}
  - {apiVersion: v1, kind: Namespace, metadata: {name: other, labels: {team: x, kubernetes.io/metadata.name: kube-system}}}
  - apiVersion: v1
    kind: Pod
    metadata: {name: web, labels: {app: web}}
    spec:
      nodeName: a
      containers: [{ports: [{name: http, containerPort: 8080}]}]
      initContainers:
        - {ports: [{name: setup, containerPort: 7000}]}
        - {restartPolicy: Always, ports: [{name: stats, containerPort: 9125, protocol: UDP}]}
    status: {podIP: 10.244.1.10}
  - {apiVersion: v1, kind: Pod, metadata: {name: near, labels: {app: near}}, spec: {nodeName: a}, status: {podIP: 10.244.1.11}}
  - {apiVersion: v1, kind: Pod, metadata: {name: host}, spec: {nodeName: a, hostNetwork: true}, status: {podIP: 172.18.0.1}}
  - {apiVersion: v1, kind: Pod, metadata: {name: far, labels: {app: far}}, spec: {nodeName: b}, status: {podIP: 10.244.2.10}}
  - {apiVersion: v1, kind: Pod, metadata: {name: guest, namespace: other}, spec: {nodeName: b}, status: {podIP: 10.244.2.11}}
  - apiVersion: v1
    kind: Service
    metadata: {name: web}
    spec: {type: NodePort, clusterIP: 10.96.0.8, selector: {app: web}, ports: [{port: 80, targetPort: http, nodePort: 30080}]}
