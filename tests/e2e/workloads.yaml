# A web and echo server on each node, and a client on each.
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: web}
spec:
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec:
      terminationGracePeriodSeconds: 0
      containers:
        - name: web
          image: localhost/busybox:dev
          ports: [{containerPort: 8080, hostPort: 8081}]
          env: [{name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}]
          command: [sh, -c, "echo web-$NODE >/index.html; httpd -p 8080 -h /; nc -ll -p 7 -e cat"]
---
apiVersion: v1
kind: Pod
metadata: {name: client-1}
spec: {nodeName: n1, terminationGracePeriodSeconds: 0, containers: [{name: client, image: "localhost/busybox:dev"}]}
---
apiVersion: v1
kind: Pod
metadata: {name: client-2}
spec: {nodeName: n2, terminationGracePeriodSeconds: 0, containers: [{name: client, image: "localhost/busybox:dev"}]}
---
apiVersion: v1
kind: Service
metadata: {name: web}
spec:
  type: LoadBalancer
  clusterIP: 10.96.0.80
  ipFamilyPolicy: PreferDualStack
  selector: {app: web}
  loadBalancerSourceRanges: [192.168.77.0/24]
  ports:
    - {name: http, port: 80, targetPort: 8080, nodePort: 30080}
    - {name: echo, port: 7, nodePort: 30007}
