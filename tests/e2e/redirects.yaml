# Two policies point at one listener on n1. Only `owner` selects the pod that has it.
apiVersion: v1
kind: Pod
metadata: {name: owner, labels: {app: owner}}
spec:
  nodeName: n1
  hostNetwork: true
  terminationGracePeriodSeconds: 0
  containers:
    - name: server
      image: localhost/busybox:dev
      command: [sh, -c, "echo owner >/index.html; httpd -f -p 169.254.77.252:988 -h /"]
---
apiVersion: v1
kind: Pod
metadata: {name: stranger, labels: {app: stranger}}
spec:
  nodeName: n1
  hostNetwork: true
  terminationGracePeriodSeconds: 0
  containers: [{name: idle, image: "localhost/busybox:dev"}]
---
apiVersion: weir.dev/v1alpha1
kind: LocalRedirectPolicy
metadata: {name: owner}
spec:
  redirectFrontend:
    addressMatcher: {ip: 169.254.77.254, toPorts: [{port: "80", protocol: TCP}]}
  redirectBackend:
    localEndpointSelector: {matchLabels: {app: owner}}
    toIP: 169.254.77.252
    toPorts: [{port: "988", protocol: TCP}]
---
apiVersion: weir.dev/v1alpha1
kind: LocalRedirectPolicy
metadata: {name: stranger}
spec:
  redirectFrontend:
    addressMatcher: {ip: 169.254.77.253, toPorts: [{port: "80", protocol: TCP}]}
  redirectBackend:
    localEndpointSelector: {matchLabels: {app: stranger}}
    toIP: 169.254.77.252
    toPorts: [{port: "988", protocol: TCP}]
