{{- $monitor := .Values.metrics.serviceMonitor }}
{{- if include "gpuledger.hasServiceMonitor" . }}
{{- $timeout := int (include "gpuledger.milliseconds" $monitor.scrapeTimeout) }}
{{- if and $monitor.interval (gt $timeout (int (include "gpuledger.milliseconds" $monitor.interval))) }}
{{- fail "metrics.serviceMonitor.scrapeTimeout is longer than its interval, so the operator would ignore the monitor." }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "gpuledger.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- merge dict $monitor.labels (include "gpuledger.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  jobLabel: app.kubernetes.io/name
  {{- with $monitor.sampleLimit }}
  sampleLimit: {{ int . }}
  {{- end }}
  selector:
    matchLabels:
      {{- include "gpuledger.selector" . | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      {{- with $monitor.interval }}
      interval: {{ . }}
      {{- end }}
      {{- with $monitor.scrapeTimeout }}
      scrapeTimeout: {{ . }}
      {{- end }}
      # The certifications' series have a `job` and a `namespace` of their own.
      honorLabels: {{ dig "honorLabels" true $monitor }}
      authorization:
        credentials:
          name: {{ include "gpuledger.metricsSecret" . | quote }}
          key: {{ $monitor.tokenSecret.key | quote }}
{{- end }}
