{{/* Short enough to take a suffix, and valid as a Service's name, which has no dot and starts with a letter. */}}
{{- define "gpuledger.name" -}}
{{- $release := .Release.Name | replace "." "-" -}}
{{- if regexMatch "^gpuledger|^[a-z].*gpuledger" $release -}}
{{- $release | trunc 50 | trimSuffix "-" -}}
{{- else -}}
{{- printf "gpuledger-%s" $release | trunc 50 | trimSuffix "-" -}}
{{- end -}}
{{- end -}}

{{- define "gpuledger.selector" -}}
app.kubernetes.io/name: gpuledger
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: service
{{- end -}}

{{- define "gpuledger.labels" -}}
{{ include "gpuledger.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{- define "gpuledger.metadata" -}}
name: {{ include "gpuledger.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "gpuledger.labels" . | nindent 2 }}
{{- end -}}

{{- define "gpuledger.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end -}}

{{- define "gpuledger.adminSecret" -}}
{{ .Values.adminToken.existingSecret | default (printf "%s-admin" (include "gpuledger.name" .)) }}
{{- end -}}

{{- define "gpuledger.metricsSecret" -}}
{{ .Values.metrics.serviceMonitor.tokenSecret.name | default (printf "%s-metrics" (include "gpuledger.name" .)) }}
{{- end -}}

{{/* These three are what a container needs to reach the ledger and the settings. */}}
{{- define "gpuledger.ledgerEnv" -}}
- name: GPULEDGER_LEDGER
  {{- with .Values.sharedLedger.existingSecret }}
  # By name, so that a Secret without it starts no pod on an empty ledger of its own.
  valueFrom:
    secretKeyRef:
      name: {{ . | quote }}
      key: GPULEDGER_LEDGER
- name: XDG_CACHE_HOME
  value: /var/lib/gpuledger/cache
- name: GPULEDGER_CACHE_MB
  value: {{ int $.Values.sharedLedger.cacheMB | quote }}
  {{- else }}
  value: /var/lib/gpuledger/ledger
  {{- end }}
- name: GPULEDGER_CONFIG
  value: /etc/gpuledger/gpuledger.toml
{{- end -}}

{{- define "gpuledger.envFrom" -}}
{{- $shared := .Values.sharedLedger.existingSecret -}}
{{- $ofLedger := ternary list (list (dict "secretRef" (dict "name" $shared))) (empty $shared) -}}
{{ concat $ofLedger .Values.envFrom | default list | toJson }}
{{- end -}}

{{- define "gpuledger.volumeMounts" -}}
- {name: ledger, mountPath: /var/lib/gpuledger}
- {name: settings, mountPath: /etc/gpuledger, readOnly: true}
- {name: tmp, mountPath: /tmp}
{{- range $index, $name := .Values.secrets }}
- {name: secret-{{ $index }}, mountPath: /var/run/secrets/gpuledger/{{ $name }}, readOnly: true}
{{- end }}
{{- range .Values.extraVolumeMounts }}
- {{ toJson . }}
{{- end }}
{{- end -}}

{{/* Gives "true" or nothing. Without the Prometheus Operator's definition, a monitor would fail the install. */}}
{{- define "gpuledger.hasServiceMonitor" -}}
{{- $wanted := toString .Values.metrics.serviceMonitor.enabled -}}
{{- $hasOperator := .Capabilities.APIVersions.Has "monitoring.coreos.com/v1/ServiceMonitor" -}}
{{- if and .Values.service.enabled (or (eq $wanted "true") (and (eq $wanted "auto") $hasOperator)) }}true{{ end -}}
{{- end -}}

{{/* A duration such as 1m30s, in milliseconds. */}}
{{- define "gpuledger.milliseconds" -}}
{{- $units := dict "ms" 1 "s" 1000 "m" 60000 "h" 3600000 }}{{ $sum := 0 }}
{{- range regexFindAll "[0-9]+[a-z]+" . -1 }}
{{- $sum = add $sum (mul (atoi (regexFind "[0-9]+" .)) (get $units (regexFind "[a-z]+" .))) }}
{{- end }}
{{- $sum }}
{{- end -}}

{{/* The service answers only to names that it knows. Unless the settings list some, they get the chart's. */}}
{{- define "gpuledger.settings" -}}
{{- $name := include "gpuledger.name" . -}}
{{- $local := printf "%s.%s" $name .Release.Namespace -}}
{{- $hosts := list $name $local (printf "%s.svc" $local) (printf "%s.svc.cluster.local" $local) .Values.ingress.host -}}
{{- $line := printf "hosts = %s" (compact $hosts | toJson) -}}
{{- $header := "(?m)^[ \\t]*\\[[ \\t]*service[ \\t]*\\].*$" -}}
{{- if regexMatch "(?m)^[ \\t]*(hosts[ \\t]*=|service[ \\t]*[.=])" .Values.settings -}}
{{ .Values.settings }}
{{- else if regexMatch $header .Values.settings -}}
{{ regexReplaceAllLiteral $header .Values.settings (printf "[service]\n%s" $line) }}
{{- else -}}
{{ printf "%s\n[service]\n%s\n" .Values.settings $line }}
{{- end -}}
{{- end -}}

{{/* These two give "true" or nothing. The pod has a token only if the settings have a source `kubernetes`. */}}
{{- define "gpuledger.hasKubernetesSource" -}}
{{- if regexMatch "(?m)^([^#\\n]*[{,])?[ \\t]*kubernetes[ \\t]*=[ \\t]*true" .Values.settings }}true{{ end -}}
{{- end -}}

{{- define "gpuledger.grantsAccess" -}}
{{- if and .Values.service.enabled .Values.rbac.create (include "gpuledger.hasKubernetesSource" .) }}true{{ end -}}
{{- end -}}
