{{- /* Helm waits for a hook's Job but not for its DaemonSet, so this Job waits for that. */}}
{{- define "weir.waitMetadata" -}}
name: weir-cleanup
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "weir.labels" . | nindent 2 }}
annotations:
  helm.sh/hook: post-delete
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}
{{- if .Values.cleanupOnUninstall -}}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "weir.waitMetadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "weir.waitMetadata" . | nindent 2 }}
rules:
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [weir-cleanup], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "weir.waitMetadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: weir-cleanup}
subjects:
  - {kind: ServiceAccount, name: weir-cleanup, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: batch/v1
kind: Job
metadata: {{- include "weir.waitMetadata" . | nindent 2 }}
    helm.sh/hook-weight: "1"
spec:
  template:
    spec:
      {{- include "weir.pod" . | nindent 6 }}
      {{- with .Values.nodeAffinity }}
      affinity:
        nodeAffinity: {{- toYaml . | nindent 10 }}
      {{- end }}
      serviceAccountName: weir-cleanup
      restartPolicy: OnFailure
      containers:
        - name: wait
          {{- include "weir.image" . | nindent 10 }}
          args: [chart, await, {{ .Release.Namespace | quote }}, weir-cleanup]
          {{- with include "weir.apiServer" . }}
          env: {{- . | nindent 12 }}
          {{- end }}
          securityContext: {{- include "weir.unprivileged" . | nindent 12 }}
{{- end }}
