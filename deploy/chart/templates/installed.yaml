# While this exists, the uninstall's hooks do nothing, even if they are applied as plain objects.
apiVersion: v1
kind: ConfigMap
metadata:
  name: weir-installed
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "weir.labels" . | nindent 4 }}
data:
  installed: ""
