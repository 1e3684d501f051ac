apiVersion: v1
kind: ServiceAccount
metadata:
  name: weir
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "weir.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: weir
  labels: {{- include "weir.labels" . | nindent 4 }}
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
  {{- if include "weir.taints" . }}
  # The ValidatingAdmissionPolicy weir-taint confines this.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [patch]
  {{- end }}
  {{- if ne .Values.policy "off" }}
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [list, watch]
  {{- $kinds := include "weir.policyKinds" . }}
  {{- if contains "kubernetes" $kinds }}
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list, watch]
  # Needed without their CRDs too: an agent that is forbidden them cannot tell that there are none, and waits.
  - apiGroups: [policy.networking.k8s.io]
    resources: [clusternetworkpolicies, adminnetworkpolicies, baselineadminnetworkpolicies]
    verbs: [list, watch]
  {{- end }}
  {{- if contains "cilium" $kinds }}
  - apiGroups: [cilium.io]
    resources: [ciliumnetworkpolicies, ciliumclusterwidenetworkpolicies, ciliumcidrgroups]
    verbs: [list, watch]
  {{- end }}
  {{- if contains "calico" $kinds }}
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
  {{- end }}
  {{- end }}
  {{- if .Values.localRedirectPolicies.enabled }}
  - apiGroups: [weir.dev]
    resources: [localredirectpolicies]
    verbs: [list, watch]
  - apiGroups: [weir.dev]
    resources: [localredirectpolicies/status]
    verbs: [patch]
  - apiGroups: [cilium.io]
    resources: [ciliumlocalredirectpolicies]
    verbs: [list, watch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: weir
  labels: {{- include "weir.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: weir}
subjects:
  - {kind: ServiceAccount, name: weir, namespace: {{ .Release.Namespace | quote }}}
