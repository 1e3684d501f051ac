# `./dev docs` makes docs/reference/values.md from this file. The comment above a key describes it there.

apiServer:
  # The API server's real address, as in your kubeconfig, and not the cluster IP of the `kubernetes` Service.
  # It is required unless kube-proxy stays, which it does when `services` is `pods` or `"off"`.
  host: ""
  # The API server's port.
  port: 6443

image:
  # `./dev image` builds the image under this name. Push it to your registry, or load it on each node.
  repository: localhost/weir
  # Empty means the chart's `appVersion`.
  tag: ""
  # Pins the image, as `sha256:…`.
  digest: ""
  # The containers' `imagePullPolicy`.
  pullPolicy: IfNotPresent
# The pods' `imagePullSecrets`.
imagePullSecrets: []

# Whose Service traffic Weir translates: `all`, `pods` (beside kube-proxy) or `"off"`.
services: all
# Network policy: `enforce`, `audit` (report denials, but let them pass) or `"off"` (beside another engine).
policy: enforce
# Whose kinds of policy the agent watches and enforces: any of `kubernetes`, `cilium` and `calico`. Its RBAC follows.
policyKinds: [kubernetes, cilium, calico]
# The cluster's name in the selectors of Cilium's policies, which is Cilium's `cluster.name`. Empty means `default`.
ciliumClusterName: ""
# Whose TCP connections are translated at the socket: `all`, `node` (under a service mesh) or `"off"`.
socketTranslation: all
# Whether flows may bypass the node's IP stack: `true` (where that is safe), `false`, or `always` (even past the firewall).
shortCut: true
# The agent's `--cluster-cidr`.
clusterCIDR: []
# The agent's `--nodeport-addresses`.
nodePortAddresses: []
# The agent's `--masquerade-all`.
masqueradeAll: false
# The agent's `--allow-forged-sources`.
allowForgedSources: []
# `text` or `json`.
logFormat: text
# Any other flags for the agent, such as `--max-flows=1048576`. See docs/reference/flags.md.
extraArgs: []
# More environment variables for the agent.
extraEnv: []

localRedirectPolicies:
  # Installs the CRD, and lets the agent watch both kinds of redirect policy.
  enabled: true
  # The CIDRs that a `toIP` may point to, as a list or comma-separated. Empty refuses every `toIP`.
  toIPRange: []
  # The CIDRs that an `addressMatcher` may name. Empty allows any address.
  addressRange: []

cni:
  # Chains the CNI plugin, which holds a new pod until its policy is in the kernel.
  enabled: true
  # The container runtime's folder of CNI configs, on the node.
  confDir: /etc/cni/net.d
  # The container runtime's folder of CNI plugins, on the node.
  binDir: /opt/cni/bin

nodeTaint:
  # Keeps pods off a node until its agent is ready, with the taint `node.weir.dev/not-ready`. See docs/guides/install.md.
  enabled: true
  # A node is tainted again when its agent has been down for this long.
  afterSeconds: 180

# Mounts a bpffs at `/sys/fs/bpf` if there is none, which needs a privileged init container.
# Systemd mounts one by itself, so on such nodes this can be false, and then no container is privileged.
mountBpffs: true

# Makes `helm uninstall` remove Weir from every node. Without it the datapath keeps its last state,
# and with `cni.enabled` no new pod starts.
cleanupOnUninstall: true

healthz:
  # `IP[:PORT]`. Empty means 0.0.0.0:10256, or no listener when `services` is `pods` or `"off"`.
  bindAddress: ""

metrics:
  # `IP[:PORT]`. Empty means 127.0.0.1:10249, or no listener when `services` is `pods` or `"off"`.
  # With a ServiceMonitor, empty means the node's IP and 10249.
  bindAddress: ""
  serviceMonitor:
    # Adds a ServiceMonitor for the Prometheus Operator.
    enabled: false
    # How often Prometheus scrapes each agent.
    interval: 30s
    # The label `job`. Set it to `kube-proxy` for kube-prometheus's dashboard and alerts.
    job: weir
    # More labels for the ServiceMonitor.
    labels: {}

# The agent's resources. There is no limit, because an agent that is killed for its memory holds up new pods.
# See docs/reference/limits.md.
resources:
  requests:
    cpu: 50m
    memory: 320Mi

# The agent's security context. `DAC_OVERRIDE` is for CNI folders that root does not own, as under Kubespray.
# `spc_t` is needed because SELinux lets no ordinary container call bpf(2) or write to the node's folders.
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
    add: [BPF, PERFMON, NET_ADMIN, NET_BROADCAST, DAC_OVERRIDE]
  seccompProfile:
    type: RuntimeDefault
  seLinuxOptions:
    type: spc_t

# How many agents an upgrade replaces at a time.
maxUnavailable: 10%
# The agent's priority class.
priorityClassName: system-node-critical
# The agent's tolerations. The default tolerates every taint.
tolerations:
  - operator: Exists
# The nodes that get an agent.
nodeSelector:
  kubernetes.io/os: linux
# Narrows those nodes. The default leaves out virtual nodes, which can run no agent and so must not wait for one.
nodeAffinity:
  requiredDuringSchedulingIgnoredDuringExecution:
    nodeSelectorTerms:
      - matchExpressions:
          - {key: type, operator: NotIn, values: [virtual-kubelet]}
          - {key: eks.amazonaws.com/compute-type, operator: NotIn, values: [fargate]}
# More annotations for the agent's pods.
podAnnotations: {}
# More labels for the agent's pods.
podLabels: {}
