# A pod whose first acts are a connection that its policy denies and one that it allows.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: newcomer}
spec:
  podSelector: {matchLabels: {app: newcomer}}
  policyTypes: [Egress]
  egress:
    - to: [{podSelector: {matchLabels: {app: web}}}]
      ports: [{port: 8080}]
---
apiVersion: v1
kind: Pod
metadata: {name: newcomer, labels: {app: newcomer}}
spec:
  nodeName: n2
  restartPolicy: Never
  containers:
    - name: client
      image: localhost/busybox:dev
      command:
        - sh
        - -c
        - |
          echo leaked | timeout 2 nc 10.96.0.80 7 &
          timeout 5 wget -qO- 10.96.0.80 | cut -c1-3
          wait
          cat /sys/class/net/eth0/mtu
