{{/* A node can run one weir, so the objects' names do not depend on the release's. */}}

{{- define "weir.labels" -}}
app.kubernetes.io/name: weir
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{- define "weir.agent" -}}
app.kubernetes.io/name: weir
app.kubernetes.io/component: agent
{{- end }}

{{- define "weir.image" -}}
{{- $image := .Values.image -}}
image: {{ printf "%s:%s%s" $image.repository (default .Chart.AppVersion $image.tag) (empty $image.digest | ternary "" (print "@" $image.digest)) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{/* What all of weir's pods share. They use the node's network, since they must work while the pods' does not. */}}
{{- define "weir.pod" -}}
hostNetwork: true
dnsPolicy: Default
enableServiceLinks: false
priorityClassName: {{ .Values.priorityClassName | quote }}
{{- with .Values.imagePullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .Values.nodeSelector }}
nodeSelector: {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .Values.nodeAffinity }}
affinity:
  nodeAffinity: {{- toYaml . | nindent 4 }}
{{- end }}
{{- end }}

{{/* For a DaemonSet. */}}
{{- define "weir.nodePod" -}}
{{ include "weir.pod" . }}
{{- $tolerations := .Values.tolerations | default list }}
{{- if not (has (dict "operator" "Exists") $tolerations) }}
{{- $tolerations = append $tolerations (dict "key" "node.weir.dev/not-ready" "operator" "Exists") }}
{{- end }}
tolerations: {{- toYaml $tolerations | nindent 2 }}
{{- end }}

{{/* For a pod that may run on any node which is up. */}}
{{- define "weir.singlePod" -}}
{{ include "weir.pod" . }}
tolerations:
  - {operator: Exists, effect: NoSchedule}
  - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute}
  # It matches no taint, and keeps the API server from adding the toleration that would.
  - {key: node.kubernetes.io/unreachable, value: never, effect: NoExecute}
  {{- range .Values.tolerations }}
  {{- if .key }}
  - {{ toJson . }}
  {{- end }}
  {{- end }}
{{- end }}

{{/* For a workload's metadata. Argo CD would wait for its pods on a node that is down before it ran the uninstall's hook. */}}
{{- define "weir.deletedByHook" -}}
{{- if .Values.cleanupOnUninstall -}}
annotations: {argocd.argoproj.io/sync-options: Delete=false}
{{- end }}
{{- end }}

{{/* Not empty if weir may change its taint. An older API server could not confine it to that. */}}
{{- define "weir.taints" -}}
{{- if and .Values.nodeTaint.enabled (semverCompare ">=1.30-0" .Capabilities.KubeVersion.Version) }}true{{ end }}
{{- end }}

{{/* The agent's --policy-kinds, which extraArgs may set too. Values kept from an older release have none, and mean all. */}}
{{- define "weir.policyKinds" -}}
{{- $kinds := join "," .Values.policyKinds | default "kubernetes,cilium,calico" }}
{{- range .Values.extraArgs }}
{{- if hasPrefix "--policy-kinds" . }}
{{- $kinds = splitList "=" . | rest | join "" | lower | default "kubernetes,cilium,calico" }}
{{- end }}
{{- end }}
{{- $kinds }}
{{- end }}

{{- define "weir.apiServer" -}}
{{- if .Values.apiServer.host -}}
- name: KUBERNETES_SERVICE_HOST
  value: {{ .Values.apiServer.host | quote }}
- name: KUBERNETES_SERVICE_PORT
  value: {{ .Values.apiServer.port | quote }}
{{- end }}
{{- end }}

{{- define "weir.unprivileged" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* Whoever changes iptables-legacy takes this lock, or would undo another's change. */}}
{{- define "weir.lockVolume" -}}
- name: xtables-lock
  hostPath: {path: /run/xtables.lock, type: FileOrCreate}
{{- end }}

{{- define "weir.cniVolumes" -}}
- name: cni-conf
  hostPath: {path: {{ quote .Values.cni.confDir }}, type: DirectoryOrCreate}
- name: cni-bin
  hostPath: {path: {{ quote .Values.cni.binDir }}, type: DirectoryOrCreate}
{{- end }}

{{/* Under /host, since AppArmor's default profile lets no container write in its own /sys/fs/bpf. */}}
{{- define "weir.pinDir" }}/host/sys/fs/bpf/weir{{ end }}
