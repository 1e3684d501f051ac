# It opens the echo port. The web port has an HTTP rule, which Weir does not enforce, and so stays shut.
apiVersion: cilium.io/v2
kind: CiliumNetworkPolicy
metadata: {name: echo-only}
spec:
  endpointSelector: {matchLabels: {confined: "yes"}}
  egress:
    - toEndpoints: [{matchLabels: {app: web}}]
      toPorts:
        - ports: [{port: "7", protocol: TCP}]
        - ports: [{port: "8080", protocol: TCP}]
          rules: {http: [{method: GET}]}
