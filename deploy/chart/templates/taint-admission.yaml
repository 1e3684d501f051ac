{{- /* One requirement of a node affinity, in CEL. `value` is the optional that it is about. */}}
{{- define "weir.requirement" -}}
{{- $values := toJson (.values | default list) -}}
{{- if eq .operator "Exists" }}{{ .value }}.hasValue()
{{- else if eq .operator "DoesNotExist" }}!{{ .value }}.hasValue()
{{- else if eq .operator "In" }}{{ .value }}.optMap(v, v in {{ $values }}).orValue(false)
{{- else if eq .operator "NotIn" }}!{{ .value }}.optMap(v, v in {{ $values }}).orValue(false)
{{- else }}{{ .value }}.optMap(v, v.matches("^-?[0-9]+$") && int(v) {{ eq .operator "Gt" | ternary ">" "<" }} int({{ $values }}[0])).orValue(false)
{{- end }}
{{- end }}

{{- /* Whether the DaemonSet's nodeSelector and nodeAffinity choose the Node, in CEL. */}}
{{- define "weir.getsAgent" -}}
{{- $all := list "true" }}
{{- range $key, $value := .Values.nodeSelector }}
{{- $all = append $all (include "weir.requirement" (dict "operator" "In" "values" (list $value) "value" (printf "object.metadata.?labels[?%q]" $key))) }}
{{- end }}
{{- $any := list }}
{{- range dig "requiredDuringSchedulingIgnoredDuringExecution" "nodeSelectorTerms" list .Values.nodeAffinity }}
{{- $term := list }}
{{- range .matchExpressions }}
{{- $term = append $term (include "weir.requirement" (merge (dict "value" (printf "object.metadata.?labels[?%q]" .key)) .)) }}
{{- end }}
{{- range .matchFields }}
{{- $term = append $term (include "weir.requirement" (merge (dict "value" "object.metadata.?name") .)) }}
{{- end }}
{{- $any = append $any (join " && " $term | default "false") }}
{{- end }}
{{- if $any }}{{ $all = append $all (printf "(%s)" (join " || " $any)) }}{{ end }}
{{- join " && " $all }}
{{- end }}

{{- if include "weir.taints" . }}
{{- $account := printf "system:serviceaccount:%s:weir" .Release.Namespace -}}
# RBAC can only grant `patch` on all of every Node. This narrows it to one taint.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: weir-taint
  labels: {{- include "weir.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes]}
  matchConditions:
    - name: is-weir
      expression: request.userInfo.username in {{ list $account (print $account "-taint") (print $account "-cleanup") | toJson }}
  variables:
    - name: isAgent
      expression: request.userInfo.username == {{ quote $account }}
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
  labels: {{- include "weir.labels" . | nindent 4 }}
spec:
  policyName: weir-taint
  validationActions: [Deny]
{{- $version := "" }}
{{- range list "v1beta1" "v1" }}
{{- if $.Capabilities.APIVersions.Has (printf "admissionregistration.k8s.io/%s/MutatingAdmissionPolicy" .) }}{{ $version = . }}{{ end }}
{{- end }}
{{- /* With narrower tolerations, a taint that comes after the Node is made could keep its agent away. */}}
{{- if and $version (has (dict "operator" "Exists") .Values.tolerations) }}
---
apiVersion: admissionregistration.k8s.io/{{ $version }}
kind: MutatingAdmissionPolicy
metadata:
  name: weir-taint
  labels: {{- include "weir.labels" . | nindent 4 }}
spec:
  # No fault here may keep a node from joining.
  failurePolicy: Ignore
  reinvocationPolicy: Never
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [nodes]}
  matchConditions:
    - name: gets-an-agent
      expression: {{ include "weir.getsAgent" . | quote }}
    - name: lacks-the-taint
      expression: object.spec.?taints.orValue([]).all(t, t.key != "node.weir.dev/not-ready")
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          has(object.spec.taints) ?
          [JSONPatch{op: "add", path: "/spec/taints/-", value: {"key": "node.weir.dev/not-ready", "effect": "NoSchedule"}}] :
          [JSONPatch{op: "add", path: "/spec/taints", value: [{"key": "node.weir.dev/not-ready", "effect": "NoSchedule"}]}]
---
apiVersion: admissionregistration.k8s.io/{{ $version }}
kind: MutatingAdmissionPolicyBinding
metadata:
  name: weir-taint
  labels: {{- include "weir.labels" . | nindent 4 }}
spec:
  policyName: weir-taint
{{- end }}
{{- end }}
