# Two pods that wait for n3, and call out as their first act. Only `control` may.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: denied}
spec:
  podSelector: {matchLabels: {app: denied}}
  policyTypes: [Ingress, Egress]
---
apiVersion: v1
kind: Pod
metadata: {name: denied, labels: {app: denied}}
spec:
  nodeSelector: {kubernetes.io/hostname: n3}
  restartPolicy: Never
  containers:
    - name: client
      image: localhost/busybox:dev
      command: [sh, -c, "timeout 3 nc fd00:200::1 7001 & timeout 3 nc 10.200.0.1 7001; wait"]
---
apiVersion: v1
kind: Pod
metadata: {name: control}
spec:
  nodeSelector: {kubernetes.io/hostname: n3}
  restartPolicy: Never
  containers:
    - name: client
      image: localhost/busybox:dev
      command: [sh, -c, "timeout 3 nc fd00:200::1 7002 & timeout 3 nc 10.200.0.1 7002; wait"]
