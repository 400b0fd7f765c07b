{{- $agent := .Values.monitoring }}
{{- $health := .Values.healthChecks }}
{{- if or ($agent).enabled ($health).enabled }}
{{- $joint := include "gpuledger.agentValues" . | fromJson }}
{{- include "gpuledger.checkSinks" (merge (dict "agent" $agent) $joint) }}
{{- $isPrivileged := and $health.enabled $health.kernelLog }}
{{- $healthSettings := and $health.enabled (include "gpuledger.healthSettings" .) }}
{{- /* The ledger knows the agent's own pods by "gpuledger-agent" in their names, and never bills them. */}}
{{- $release := .Release.Name | replace "." "-" | trunc 36 | trimSuffix "-" }}
{{- $name := ternary "gpuledger-agent" (printf "gpuledger-agent-%s" $release) (eq $release "gpuledger") }}
{{- $component := dict "app.kubernetes.io/name" "gpuledger-agent" "app.kubernetes.io/component" "agent" }}
{{- $selector := merge dict $component (include "gpuledger.selector" . | fromYaml) }}
{{- $labels := merge dict $component (include "gpuledger.labels" . | fromYaml) }}
{{- $scraped := has "prometheus" $joint.sinks }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels: {{ toJson $selector }}
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 10%
  template:
    metadata:
      labels: {{ toJson $labels }}
      annotations:
        {{- if semverCompare "<1.30-0" .Capabilities.KubeVersion.Version }}
        container.apparmor.security.beta.kubernetes.io/agent: unconfined
        {{- end }}
        {{- with $healthSettings }}
        checksum/health: {{ sha256sum . | quote }}
        {{- end }}
    spec:
      # NVML gives the host's process ids.
      hostPID: true
      priorityClassName: system-node-critical
      automountServiceAccountToken: false
      enableServiceLinks: false
      {{- with $agent.runtimeClassName }}
      runtimeClassName: {{ . | quote }}
      {{- end }}
      nodeSelector: {{ toJson $agent.nodeSelector }}
      tolerations: {{ toJson $agent.tolerations }}
      {{- if or $agent.nodeSelector $agent.affinity.nodeAffinity }}
      affinity: {{ toJson $agent.affinity }}
      {{- else }}
      # On a node with no GPU the agent would keep exiting.
      affinity: {{ merge (include "gpuledger.onGpuNodes" . | fromYaml) $agent.affinity | toJson }}
      {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ . | quote }}
        {{- end }}
      {{- end }}
      containers:
        - name: agent
          image: {{ include "gpuledger.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [gpuledger]
          args:
            - agent
            - "--interval={{ $agent.interval }}"
            - --kubelet-socket=/var/lib/kubelet/pod-resources/kubelet.sock
            - --pod-logs-dir=/var/log/pods
            {{- if $health.enabled }}
            - --sysfs=/host/sys
            - --state-dir=/var/lib/gpuledger-health
            {{- if not $agent.enabled }}
            - --health-only
            {{- end }}
            {{- if $healthSettings }}
            - --health-config=/etc/gpuledger-health/health.toml
            {{- end }}
            {{- else }}
            - --no-health
            {{- end }}
            {{- with $joint.sinks }}
            - {{ printf "--sink=%s" (join "," .) | quote }}
            {{- end }}
            {{- with $joint.cluster }}
            - {{ printf "--cluster=%v" . | quote }}
            {{- end }}
            {{- if $scraped }}
            - "--sink-opt=listen={{ .Values.listenAddress }}:9410"
            {{- end }}
            {{- range $joint.options }}
            - {{ printf "--sink-opt=%s" . | quote }}
            {{- end }}
            {{- range $agent.extraArgs }}
            - {{ toString . | quote }}
            {{- end }}
          env:
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
            {{- if $agent.mig }}
            - {name: NVIDIA_MIG_MONITOR_DEVICES, value: all}
            {{- end }}
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            {{- range $joint.env }}
            {{- /* --set makes a number of a time-out, and Kubernetes takes only text. */}}
            - {{ ternary (merge (dict "value" (toString .value)) .) . (hasKey . "value") | toJson }}
            {{- end }}
          {{- if $scraped }}
          ports:
            - {name: metrics, containerPort: 9410}
          {{- end }}
          resources: {{ toJson $agent.resources }}
          securityContext:
            runAsUser: 0
            runAsGroup: 0
            # Only a privileged container may open /dev/kmsg.
            privileged: {{ $isPrivileged }}
            # Kubernetes counts SYS_ADMIN as escalation.
            allowPrivilegeEscalation: {{ or $agent.mig $isPrivileged }}
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            {{- if semverCompare ">=1.30-0" .Capabilities.KubeVersion.Version }}
            # The runtime's profile hides the environments of the host's processes.
            appArmorProfile: {type: Unconfined}
            {{- end }}
            capabilities:
              drop: [ALL]
              # To read other users' /proc/PID/environ.
              add: [SYS_PTRACE, DAC_READ_SEARCH{{ if $agent.mig }}, SYS_ADMIN{{ end }}]
          volumeMounts:
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            - {name: pod-logs, mountPath: /var/log/pods, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- if $health.enabled }}
            - {name: sysfs, mountPath: /host/sys, readOnly: true}
            - {name: health-state, mountPath: /var/lib/gpuledger-health}
            {{- end }}
            {{- if $healthSettings }}
            - {name: health-settings, mountPath: /etc/gpuledger-health, readOnly: true}
            {{- end }}
            {{- range $agent.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        # The folder, since the kubelet makes a new socket each time that it starts.
        - name: pod-resources
          hostPath: {path: {{ printf "%s/pod-resources" $agent.kubeletDir | quote }}, type: Directory}
        - name: pod-logs
          hostPath: {path: {{ $agent.podLogsDir | quote }}, type: Directory}
        - name: tmp
          emptyDir: {sizeLimit: 64Mi}
        {{- if $health.enabled }}
        - name: sysfs
          hostPath: {path: /sys, type: Directory}
        # On the host, so that a node's faults and repairs outlive the pod.
        - name: health-state
          hostPath: {path: {{ $health.stateDir | quote }}, type: DirectoryOrCreate}
        {{- end }}
        {{- if $healthSettings }}
        - name: health-settings
          configMap: {name: {{ $name }}}
        {{- end }}
        {{- range $agent.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
{{- with $healthSettings }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{ toJson $labels }}
data:
  health.toml: {{ toJson . }}
{{- end }}
{{- if $agent.podMonitor.enabled }}
{{- if not $scraped }}
{{- fail "monitoring.podMonitor needs prometheus in monitoring.sink or healthChecks.sink." }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ merge dict $agent.podMonitor.labels $labels | toJson }}
spec:
  selector:
    matchLabels: {{ toJson $selector }}
  podMetricsEndpoints:
    - port: metrics
      interval: 30s
      honorTimestamps: true
      relabelings:
        - {targetLabel: job, replacement: gpuledger-agent}
{{- end }}
{{- end }}
