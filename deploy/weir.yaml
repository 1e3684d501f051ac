# Made from deploy/chart by `./dev manifests`. Replace API_SERVER_HOST and the image; see docs/guides/install.md.
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: weir
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: weir
    app.kubernetes.io/version: "0.1.0"
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: weir-taint
  labels:
    app.kubernetes.io/name: weir
    app.kubernetes.io/version: "0.1.0"
  namespace: "kube-system"
---
# While this exists, the uninstall's hooks do nothing, even if they are applied as plain objects.
apiVersion: v1
kind: ConfigMap
metadata:
  name: weir-installed
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: weir
    app.kubernetes.io/version: "0.1.0"
data:
  installed: ""
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: localredirectpolicies.weir.dev
spec:
  group: weir.dev
  scope: Namespaced
  names:
    kind: LocalRedirectPolicy
    listKind: LocalRedirectPolicyList
    plural: localredirectpolicies
    singular: localredirectpolicy
    shortNames: [lrp]
    categories: [weir]
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Address, type: string, jsonPath: .spec.redirectFrontend.addressMatcher.ip}
        - {name: Service, type: string, jsonPath: .spec.redirectFrontend.serviceMatcher.serviceName}
        - {name: To IP, type: string, jsonPath: .spec.redirectBackend.toIP}
        - {name: Accepted, type: string, jsonPath: '.status.conditions[?(@.type=="Accepted")].status'}
        - {name: Reason, type: string, jsonPath: '.status.conditions[?(@.type=="Accepted")].reason'}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Message, type: string, priority: 1, jsonPath: '.status.conditions[?(@.type=="Accepted")].message'}
      schema:
        openAPIV3Schema:
          description: >-
            Sends flows for an address or a Service to pods on the client's own node. The backends are
            pods of the policy's namespace, but the clients are those of every namespace, and the node.
          type: object
          required: [spec]
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              type: object
              required: [redirectFrontend, redirectBackend]
              x-kubernetes-validations:
                - message: toIP must be of the family of the addressMatcher's ip
                  rule: >-
                    !has(self.redirectBackend.toIP) || !has(self.redirectFrontend.addressMatcher)
                    || self.redirectBackend.toIP.contains(':') == self.redirectFrontend.addressMatcher.ip.contains(':')
                - message: >-
                    one frontend port needs a first backend port of its protocol; several each need a
                    backend port of their name and protocol
                  rule: >-
                    !has(self.redirectFrontend.addressMatcher)
                    || (size(self.redirectFrontend.addressMatcher.toPorts) == 1
                    ? self.redirectFrontend.addressMatcher.toPorts[0].protocol == self.redirectBackend.toPorts[0].protocol
                    : self.redirectFrontend.addressMatcher.toPorts.all(f, has(f.name) && self.redirectBackend.toPorts.exists(b,
                    has(b.name) && b.name.lowerAscii() == f.name.lowerAscii() && b.protocol == f.protocol)))
                - message: >-
                    one frontend port needs a first backend port of its protocol; several each need a
                    backend port of their name and protocol
                  rule: >-
                    !has(self.redirectFrontend.serviceMatcher) || !has(self.redirectFrontend.serviceMatcher.toPorts)
                    || (size(self.redirectFrontend.serviceMatcher.toPorts) == 1
                    ? self.redirectFrontend.serviceMatcher.toPorts[0].protocol == self.redirectBackend.toPorts[0].protocol
                    : self.redirectFrontend.serviceMatcher.toPorts.all(f, has(f.name) && self.redirectBackend.toPorts.exists(b,
                    has(b.name) && b.name.lowerAscii() == f.name.lowerAscii() && b.protocol == f.protocol)))
              properties:
                description:
                  description: Free text.
                  type: string
                skipRedirectFromBackend:
                  description: Leave the selected pods' own flows to the frontend alone, ready or not.
                  type: boolean
                  default: false
                redirectFrontend:
                  description: The flows to redirect.
                  type: object
                  x-kubernetes-validations:
                    - message: give exactly one of addressMatcher and serviceMatcher
                      rule: has(self.addressMatcher) != has(self.serviceMatcher)
                  properties:
                    addressMatcher:
                      description: An address that is neither a Service's nor a pod's.
                      type: object
                      required: [ip, toPorts]
                      properties:
                        ip:
                          description: One IPv4 or IPv6 address, inside the agents' --redirect-address-range if they have one.
                          type: string
                          maxLength: 45
                          anyOf: [{format: ipv4}, {format: ipv6}]
                        toPorts:
                          description: One port goes to the first backend port. Several are paired by name.
                          type: array
                          minItems: 1
                          maxItems: 64
                          x-kubernetes-list-type: map
                          x-kubernetes-list-map-keys: [port, protocol]
                          items: &port
                            type: object
                            required: [port, protocol]
                            properties:
                              port:
                                description: A number from 1 to 65535, as a string.
                                type: string
                                maxLength: 5
                                pattern: ^[1-9][0-9]*$
                                x-kubernetes-validations:
                                  - {message: a port is at most 65535, rule: size(self) < 5 || self <= '65535'}
                              protocol:
                                type: string
                                maxLength: 3
                                enum: [TCP, UDP]
                              name:
                                description: Pairs a frontend port with a backend port. Case does not count.
                                type: string
                                maxLength: 63
                                pattern: ^[A-Za-z0-9]([-A-Za-z0-9]*[A-Za-z0-9])?$
                    serviceMatcher:
                      description: The cluster IPs of a Service.
                      type: object
                      required: [serviceName, namespace]
                      properties:
                        serviceName:
                          type: string
                          maxLength: 63
                          pattern: &label ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                        namespace:
                          description: It must be the policy's own.
                          type: string
                          maxLength: 63
                          pattern: *label
                        toPorts:
                          description: >-
                            Ports of the Service. Without it, one backend port takes every Service port of
                            its protocol, and several are paired with the Service's ports by name.
                          type: array
                          maxItems: 64
                          x-kubernetes-list-type: map
                          x-kubernetes-list-map-keys: [port, protocol]
                          items: *port
                redirectBackend:
                  description: Where the flows land.
                  type: object
                  required: [localEndpointSelector, toPorts]
                  properties:
                    toIP:
                      description: >-
                        An address of the node on which the selected hostNetwork pod listens, in the place of
                        the pod's own. It must be inside the agents' --redirect-to-ip-range.
                      type: string
                      maxLength: 45
                      anyOf: [{format: ipv4}, {format: ipv6}]
                    toPorts:
                      description: The ports on the backend. The pod need not declare them.
                      type: array
                      minItems: 1
                      maxItems: 64
                      x-kubernetes-list-type: atomic
                      items: *port
                    localEndpointSelector:
                      description: Selects pods of the policy's namespace. Those that are ready and on the client's node are backends.
                      type: object
                      x-kubernetes-map-type: atomic
                      properties:
                        matchLabels:
                          type: object
                          additionalProperties: &value
                            type: string
                            maxLength: 63
                            pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                        matchExpressions:
                          type: array
                          maxItems: 64
                          x-kubernetes-list-type: atomic
                          items:
                            type: object
                            required: [key, operator]
                            x-kubernetes-validations:
                              - message: In and NotIn need values, and the other operators take none
                                rule: (self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)
                            properties:
                              key:
                                type: string
                                maxLength: 317
                                pattern: ^[A-Za-z0-9][-A-Za-z0-9_./]*$
                              operator:
                                type: string
                                enum: [In, NotIn, Exists, DoesNotExist]
                              values:
                                type: array
                                x-kubernetes-list-type: atomic
                                items: *value
            status:
              description: Written by the agents.
              type: object
              properties:
                observedGeneration:
                  type: integer
                  format: int64
                conditions:
                  description: Accepted is True unless some node has rejected the policy.
                  type: array
                  maxItems: 8
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status, reason, message, lastTransitionTime]
                    properties:
                      type: {type: string}
                      status: {type: string, enum: ["True", "False", Unknown]}
                      reason: {type: string}
                      message: {type: string}
                      observedGeneration: {type: integer, format: int64}
                      lastTransitionTime: {type: string, format: date-time}
                rejections:
                  description: Some of the nodes that have rejected the policy. `weir status` on a node always has its own reason.
                  type: array
                  maxItems: 32
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [node]
                  items:
                    type: object
                    required: [node, reason, message, lastConfirmedTime]
                    properties:
                      node: {type: string}
                      everywhere:
                        description: Nothing on this node is the cause, so it speaks for every node with the same flags.
                        type: boolean
                      reason: {type: string}
                      message: {type: string}
                      lastConfirmedTime: {type: string, format: date-time}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: weir
  labels:
    app.kubernetes.io/name: weir
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [""]
    resources: [services, nodes, pods]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [servicecidrs]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  # The ValidatingAdmissionPolicy weir-taint confines this.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [patch]
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list, watch]
  # Needed without their CRDs too: an agent that is forbidden them cannot tell that there are none, and waits.
  - apiGroups: [policy.networking.k8s.io]
    resources: [clusternetworkpolicies, adminnetworkpolicies, baselineadminnetworkpolicies]
    verbs: [list, watch]
  - apiGroups: [cilium.io]
    resources: [ciliumnetworkpolicies, ciliumclusterwidenetworkpolicies, ciliumcidrgroups]
    verbs: [list, watch]
  - apiGroups: [crd.projectcalico.org, projectcalico.org]
    resources:
      - networkpolicies
      - globalnetworkpolicies
      - stagednetworkpolicies
      - stagedglobalnetworkpolicies
      - stagedkubernetesnetworkpolicies
      - tiers
      - networksets
      - globalnetworksets
      - hostendpoints
    verbs: [list, watch]
  # Calico's own API server asks for these too.
  - apiGroups: [projectcalico.org]
    resources: [tier.networkpolicies, tier.globalnetworkpolicies, tier.stagednetworkpolicies, tier.stagedglobalnetworkpolicies]
    verbs: [list, watch]
  - apiGroups: [projectcalico.org]
    resources: [tiers]
    verbs: [get]
  # Calico's selectors can ask for their labels.
  - apiGroups: [""]
    resources: [serviceaccounts]
    verbs: [list, watch]
  - apiGroups: [weir.dev]
    resources: [localredirectpolicies]
    verbs: [list, watch]
  - apiGroups: [weir.dev]
    resources: [localredirectpolicies/status]
    verbs: [patch]
  - apiGroups: [cilium.io]
    resources: [ciliumlocalredirectpolicies]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: weir-taint
  labels:
    app.kubernetes.io/name: weir
    app.kubernetes.io/version: "0.1.0"
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: weir
  labels:
    app.kubernetes.io/name: weir
    app.kubernetes.io/version: "0.1.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: weir}
subjects:
  - {kind: ServiceAccount, name: weir, namespace: "kube-system"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: weir-taint
  labels:
    app.kubernetes.io/name: weir
    app.kubernetes.io/version: "0.1.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: weir-taint}
subjects:
  - {kind: ServiceAccount, name: weir-taint, namespace: "kube-system"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: weir-taint
  labels:
    app.kubernetes.io/name: weir
    app.kubernetes.io/version: "0.1.0"
  namespace: "kube-system"
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [weir], verbs: [get]}
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [weir-cleanup], verbs: [delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: weir-taint
  labels:
    app.kubernetes.io/name: weir
    app.kubernetes.io/version: "0.1.0"
  namespace: "kube-system"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: weir-taint}
subjects:
  - {kind: ServiceAccount, name: weir-taint, namespace: "kube-system"}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: weir
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: weir
    app.kubernetes.io/version: "0.1.0"
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: weir
      app.kubernetes.io/component: agent
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        app.kubernetes.io/component: agent
        app.kubernetes.io/name: weir
      annotations:
        kubectl.kubernetes.io/default-container: agent
    spec:
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      priorityClassName: "system-node-critical"
      nodeSelector:
        kubernetes.io/os: linux
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: type
                operator: NotIn
                values:
                - virtual-kubelet
              - key: eks.amazonaws.com/compute-type
                operator: NotIn
                values:
                - fargate
      tolerations:
        - operator: Exists
      serviceAccountName: weir
      initContainers:
        - name: prepare
          image: "localhost/weir:0.1.0"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          args:
            - chart
            - prepare
            - --mount-for=/host/sys/fs/bpf/weir
            - "--install-in=/opt/cni/bin"
          resources:
            requests:
              cpu: 50m
              memory: 320Mi
          securityContext:
            # Kubernetes lets only a privileged container make a mount that the node sees.
            privileged: true
          volumeMounts:
            - {name: bpffs, mountPath: /host/sys/fs/bpf, mountPropagation: Bidirectional}
            - {name: cni-conf, mountPath: "/etc/cni/net.d"}
            - {name: cni-bin, mountPath: "/opt/cni/bin"}
      containers:
        - name: agent
          image: "localhost/weir:0.1.0"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          args:
            - agent
            - "--log-format=text"
            - "--policy=enforce"
            - "--policy-kinds=kubernetes,cilium,calico"
            - "--redirects=on"
            - "--services=all"
            - "--short-cut=on"
            - "--socket-translation=all"
          # The folders are variables, so that `weir doctor` finds them too.
          env:
            - name: KUBERNETES_SERVICE_HOST
              value: "API_SERVER_HOST"
            - name: KUBERNETES_SERVICE_PORT
              value: "6443"
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: NODE_IP
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
            - name: WEIR_PIN_DIR
              value: /host/sys/fs/bpf/weir
            - name: WEIR_CNI_CONF_DIR
              value: "/etc/cni/net.d"
            - name: WEIR_CNI_BIN_DIR
              value: "/opt/cni/bin"
          # The probes use the control socket. Port 10256 may be kube-proxy's, and /healthz also fails on a node
          # that is leaving. Only an agent that does not answer is restarted: that cures no full map or lost API server.
          startupProbe:
            exec: {command: [weir, status]}
            periodSeconds: 2
            timeoutSeconds: 10
            failureThreshold: 150
          livenessProbe:
            exec: {command: [weir, status]}
            periodSeconds: 30
            timeoutSeconds: 30
            failureThreshold: 4
          readinessProbe:
            exec: {command: [weir, chart, ready]}
            periodSeconds: 10
            timeoutSeconds: 10
          resources:
            requests:
              cpu: 50m
              memory: 320Mi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              add:
              - BPF
              - PERFMON
              - NET_ADMIN
              - NET_BROADCAST
              - DAC_OVERRIDE
              drop:
              - ALL
            readOnlyRootFilesystem: true
            seLinuxOptions:
              type: spc_t
            seccompProfile:
              type: RuntimeDefault
          volumeMounts:
            - {name: bpffs, mountPath: /host/sys/fs/bpf}
            - {name: cgroups, mountPath: /host/sys/fs/cgroup, readOnly: true}
            - {name: run, mountPath: /run/weir}
            - {name: xtables-lock, mountPath: /run/xtables.lock}
            - {name: cni-conf, mountPath: "/etc/cni/net.d"}
            - {name: cni-bin, mountPath: "/opt/cni/bin", readOnly: true}
      volumes:
        - name: bpffs
          hostPath: {path: /sys/fs/bpf, type: Directory}
        - name: cgroups
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        - name: run
          hostPath: {path: /run/weir, type: DirectoryOrCreate}
        - name: xtables-lock
          hostPath: {path: /run/xtables.lock, type: FileOrCreate}
        - name: cni-conf
          hostPath: {path: "/etc/cni/net.d", type: DirectoryOrCreate}
        - name: cni-bin
          hostPath: {path: "/opt/cni/bin", type: DirectoryOrCreate}
---
# Taints each Node whose agent stays down.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: weir-taint
  labels:
    app.kubernetes.io/name: weir
    app.kubernetes.io/version: "0.1.0"
  namespace: "kube-system"
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: weir, app.kubernetes.io/component: taint}
  template:
    metadata:
      labels: {app.kubernetes.io/name: weir, app.kubernetes.io/component: taint}
    spec:
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      priorityClassName: "system-node-critical"
      nodeSelector:
        kubernetes.io/os: linux
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: type
                operator: NotIn
                values:
                - virtual-kubelet
              - key: eks.amazonaws.com/compute-type
                operator: NotIn
                values:
                - fargate
      tolerations:
        - {operator: Exists, effect: NoSchedule}
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute}
        # It matches no taint, and keeps the API server from adding the toleration that would.
        - {key: node.kubernetes.io/unreachable, value: never, effect: NoExecute}
      serviceAccountName: weir-taint
      containers:
        - name: taint
          image: "localhost/weir:0.1.0"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          args: [chart, taint, "kube-system", "180"]
          env:
            - name: KUBERNETES_SERVICE_HOST
              value: "API_SERVER_HOST"
            - name: KUBERNETES_SERVICE_PORT
              value: "6443"
          resources:
            requests: {cpu: 5m, memory: 32Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
---
# RBAC can only grant `patch` on all of every Node. This narrows it to one taint.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: weir-taint
  labels:
    app.kubernetes.io/name: weir
    app.kubernetes.io/version: "0.1.0"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes]}
  matchConditions:
    - name: is-weir
      expression: request.userInfo.username in ["system:serviceaccount:kube-system:weir","system:serviceaccount:kube-system:weir-taint","system:serviceaccount:kube-system:weir-cleanup"]
  variables:
    - name: isAgent
      expression: request.userInfo.username == "system:serviceaccount:kube-system:weir"
    - name: taints
      expression: object.spec.?taints.orValue([])
    - name: oldTaints
      expression: oldObject.spec.?taints.orValue([])
  validations:
    - message: an agent of weir may change only its own Node
      expression: >-
        !variables.isAgent ||
        object.metadata.name in request.userInfo.?extra[?"authentication.kubernetes.io/node-name"].orValue([])
    - message: weir may change only the taint node.weir.dev/not-ready
      expression: >-
        variables.taints.filter(t, t.key != "node.weir.dev/not-ready") ==
        variables.oldTaints.filter(t, t.key != "node.weir.dev/not-ready") &&
        [[dyn(object.spec), dyn(oldObject.spec)], [dyn(object.metadata), dyn(oldObject.metadata)]].all(pair,
        pair.all(side, side.all(k, k in ["taints", "managedFields"] || pair[0][?k] == pair[1][?k])))
    - message: an agent of weir may only remove that taint, and it must evict no pod
      expression: >-
        variables.taints.all(t, t in variables.oldTaints || !variables.isAgent && t.effect == "NoSchedule")
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: weir-taint
  labels:
    app.kubernetes.io/name: weir
    app.kubernetes.io/version: "0.1.0"
spec:
  policyName: weir-taint
  validationActions: [Deny]
