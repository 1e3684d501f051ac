{{- $values := .Values }}
{{- $redirects := $values.localRedirectPolicies }}
{{- if and (eq $values.services "all") (not $values.apiServer.host) }}
{{- fail "apiServer.host is not set. Weir serves the cluster IP of the `kubernetes` Service, so it cannot reach the API server by it. Give the real address (see `kubectl cluster-info`) with --set apiServer.host=HOST --set apiServer.port=PORT, or run beside kube-proxy with --set services=pods." }}
{{- end }}
{{- $flags := dict
  "services" $values.services
  "policy" $values.policy
  "policy-kinds" (join "," $values.policyKinds)
  "cilium-cluster-name" $values.ciliumClusterName
  "socket-translation" $values.socketTranslation
  "short-cut" (get (dict "true" "on" "false" "off" "always" "always") (toString $values.shortCut))
  "cluster-cidr" (join "," $values.clusterCIDR)
  "nodeport-addresses" (join "," $values.nodePortAddresses)
  "masquerade-all" $values.masqueradeAll
  "allow-forged-sources" (join "," $values.allowForgedSources)
  "log-format" $values.logFormat
  "redirects" (ternary "on" "off" $redirects.enabled)
  "redirect-to-ip-range" (join "," $redirects.toIPRange)
  "redirect-address-range" (join "," $redirects.addressRange)
  "healthz-bind-address" $values.healthz.bindAddress
  "metrics-bind-address" ($values.metrics.bindAddress | default (ternary "$(NODE_IP)" "" $values.metrics.serviceMonitor.enabled))
}}
{{- /* The agent refuses a flag that is given twice. */}}
{{- range $values.extraArgs }}
{{- $_ := unset $flags (splitList "=" . | first | trimPrefix "--") }}
{{- end -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: weir
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "weir.labels" . | nindent 4 }}
  {{- with include "weir.deletedByHook" . }}
  {{ . }}
  {{- end }}
spec:
  selector:
    matchLabels: {{- include "weir.agent" . | nindent 6 }}
  updateStrategy:
    rollingUpdate:
      maxUnavailable: {{ toYaml $values.maxUnavailable }}
  template:
    metadata:
      labels: {{- merge (include "weir.agent" . | fromYaml) $values.podLabels | toYaml | nindent 8 }}
      annotations: {{- merge (dict "kubectl.kubernetes.io/default-container" "agent") $values.podAnnotations | toYaml | nindent 8 }}
    spec:
      {{- include "weir.nodePod" . | nindent 6 }}
      serviceAccountName: weir
      initContainers:
        - name: prepare
          {{- include "weir.image" . | nindent 10 }}
          args:
            - chart
            - prepare
            {{- if $values.mountBpffs }}
            - --mount-for={{ include "weir.pinDir" . }}
            {{- end }}
            {{- if $values.cni.enabled }}
            - {{ print "--install-in=" $values.cni.binDir | quote }}
            {{- else }}
            - {{ print "--unchain-in=" $values.cni.confDir | quote }}
            {{- end }}
          resources: {{- toYaml $values.resources | nindent 12 }}
          securityContext:
            {{- if $values.mountBpffs }}
            # Kubernetes lets only a privileged container make a mount that the node sees.
            privileged: true
            {{- else }}
            {{- include "weir.unprivileged" . | replace "drop: [ALL]" "drop: [ALL], add: [DAC_OVERRIDE]" | nindent 12 }}
            seLinuxOptions: {{ toJson $values.securityContext.seLinuxOptions }}
            {{- end }}
          volumeMounts:
            {{- if $values.mountBpffs }}
            - {name: bpffs, mountPath: /host/sys/fs/bpf, mountPropagation: Bidirectional}
            {{- end }}
            - {name: cni-conf, mountPath: {{ quote $values.cni.confDir }}}
            - {name: cni-bin, mountPath: {{ quote $values.cni.binDir }}}
      containers:
        - name: agent
          {{- include "weir.image" . | nindent 10 }}
          args:
            - agent
            {{- range $name, $value := $flags }}
            {{- if $value }}
            - {{ printf "--%s=%v" $name $value | quote }}
            {{- end }}
            {{- end }}
            {{- range $values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          # The folders are variables, so that `weir doctor` finds them too.
          env:
            {{- with include "weir.apiServer" . }}
            {{- . | nindent 12 }}
            {{- end }}
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: NODE_IP
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
            - name: WEIR_PIN_DIR
              value: {{ include "weir.pinDir" . }}
            {{- if $values.cni.enabled }}
            - name: WEIR_CNI_CONF_DIR
              value: {{ quote $values.cni.confDir }}
            - name: WEIR_CNI_BIN_DIR
              value: {{ quote $values.cni.binDir }}
            {{- end }}
            {{- with $values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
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
          resources: {{- toYaml $values.resources | nindent 12 }}
          securityContext: {{- toYaml $values.securityContext | nindent 12 }}
          volumeMounts:
            - {name: bpffs, mountPath: /host/sys/fs/bpf}
            - {name: cgroups, mountPath: /host/sys/fs/cgroup, readOnly: true}
            - {name: run, mountPath: /run/weir}
            - {name: xtables-lock, mountPath: /run/xtables.lock}
            {{- if $values.cni.enabled }}
            - {name: cni-conf, mountPath: {{ quote $values.cni.confDir }}}
            - {name: cni-bin, mountPath: {{ quote $values.cni.binDir }}, readOnly: true}
            {{- end }}
      volumes:
        - name: bpffs
          hostPath: {path: /sys/fs/bpf, type: Directory}
        - name: cgroups
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        - name: run
          hostPath: {path: /run/weir, type: DirectoryOrCreate}
        {{- include "weir.lockVolume" . | nindent 8 }}
        {{- include "weir.cniVolumes" . | nindent 8 }}
