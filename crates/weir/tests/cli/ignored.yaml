# Headless and ExternalName Services have no frontends. Slices of names, or with no Service, have no backends.
apiVersion: v1
kind: Node
metadata: {name: node-a}
spec: {podCIDR: 10.244.1.0/24}
status: {addresses: [{type: InternalIP, address: 172.18.0.11}]}
---
apiVersion: v1
kind: Pod
metadata: {name: client, labels: {app: client}}
spec: {nodeName: node-a, containers: [{name: app, image: app}]}
status: {podIP: 10.244.1.11}
---
apiVersion: v1
kind: Service
metadata: {name: headless}
spec: {clusterIP: None, selector: {app: client}, externalIPs: [198.51.100.7], ports: [{port: 80}]}
---
apiVersion: v1
kind: Service
metadata: {name: alias}
spec: {type: ExternalName, externalName: example.org, clusterIP: 10.96.0.21, ports: [{port: 80}]}
---
apiVersion: v1
kind: Service
metadata: {name: web}
spec: {clusterIP: 10.96.0.20, ports: [{port: 80}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: web-names, labels: {kubernetes.io/service-name: web}}
addressType: FQDN
ports: [{port: 80}]
endpoints: [{addresses: [example.org]}]
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: web}
addressType: IPv4
ports: [{port: 80}]
endpoints: [{addresses: [203.0.113.50]}]
---
apiVersion: weir.dev/v1alpha1
kind: FlowTest
metadata: {name: ignored}
flows:
  - {from: default/client, to: "198.51.100.7:80", expect: allow, addresses: ["198.51.100.7:80"]}
  - {from: default/client, to: "10.96.0.21:80", expect: allow, addresses: ["10.96.0.21:80"]}
  - {from: default/client, to: "svc:default/web:80", expect: reject, reason: no-endpoints}
