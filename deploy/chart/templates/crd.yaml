{{- /* A template, since Helm never upgrades what is in crds/. It is kept, since the policies would go with it. */}}
{{- if .Values.localRedirectPolicies.enabled }}
{{- .Files.Get "files/localredirectpolicies.yaml" | replace "\nmetadata:\n" "\nmetadata:\n  annotations: {helm.sh/resource-policy: keep}\n" }}
{{- end }}
