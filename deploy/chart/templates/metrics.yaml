{{- $metrics := .Values.metrics }}
{{- if $metrics.serviceMonitor.enabled }}
{{- if regexMatch `^(127\.|\[?::1(\]|$))` $metrics.bindAddress }}
{{- fail "metrics.bindAddress is on loopback, where the ServiceMonitor cannot reach it. Leave it empty for the node's IP." }}
{{- end -}}
apiVersion: v1
kind: Service
metadata:
  name: weir-metrics
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "weir.labels" . | nindent 4 }}
spec:
  clusterIP: None
  # The metrics of an agent that is not ready say why.
  publishNotReadyAddresses: true
  selector: {{- include "weir.agent" . | nindent 4 }}
  ports:
    - name: metrics
      port: {{ regexFind `(^[^:]*|\]):\d+$` $metrics.bindAddress | splitList ":" | last | default 10249 }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: weir
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (include "weir.labels" . | fromYaml) $metrics.serviceMonitor.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: weir}
  endpoints:
    - port: metrics
      interval: {{ quote $metrics.serviceMonitor.interval }}
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
        - {action: replace, replacement: {{ quote $metrics.serviceMonitor.job }}, targetLabel: job}
{{- end }}
