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
