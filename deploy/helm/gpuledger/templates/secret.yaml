{{- if .Values.service.enabled }}
{{- $made := dict }}
{{- if not .Values.adminToken.existingSecret }}
{{- $_ := set $made (include "gpuledger.adminSecret" .) .Values.adminToken.key }}
{{- end }}
{{- if not .Values.metrics.serviceMonitor.tokenSecret.name }}
{{- $_ := set $made (include "gpuledger.metricsSecret" .) .Values.metrics.serviceMonitor.tokenSecret.key }}
{{- end }}
{{- range $name, $key := $made }}
{{- $before := dig "data" $key "" (lookup "v1" "Secret" $.Release.Namespace $name) }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "gpuledger.labels" $ | nindent 4 }}
data:
  {{ $key | quote }}: {{ $before | default (randAlphaNum 48 | b64enc) | quote }}
{{- end }}
{{- end }}
