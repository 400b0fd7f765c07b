{{- define "gpuledger.controllerName" -}}
{{ include "gpuledger.name" . }}-controller
{{- end -}}

{{/* The controller runs beside the service, since only that pod can reach the ledger's volume. */}}
{{- define "gpuledger.controllerContainer" -}}
name: controller
image: {{ include "gpuledger.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
command: [gpuledger]
args:
  - certify
  - controller
  - {{ printf "--lease-namespace=%s" .Release.Namespace | quote }}
  {{- range .Values.controller.namespaces }}
  - {{ printf "--namespace=%s" . | quote }}
  {{- end }}
  {{- with .Values.controller.cluster }}
  - {{ printf "--cluster=%v" . | quote }}
  {{- end }}
  {{- if .Values.controller.existingClaim }}
  - --folder=/var/lib/gpuledger-runs/certifications
  {{- end }}
env:
  {{- include "gpuledger.ledgerEnv" . | nindent 2 }}
  {{- with .Values.env }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
envFrom: {{ include "gpuledger.envFrom" . }}
resources: {{ toJson .Values.controller.resources }}
securityContext: {{ toJson .Values.securityContext }}
volumeMounts:
  {{- include "gpuledger.volumeMounts" . | nindent 2 }}
  # Its own account, in place of the pod's, so that the service's container gains no right to start pods.
  - {name: controller-token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
  {{- if .Values.controller.existingClaim }}
  - {name: runs, mountPath: /var/lib/gpuledger-runs}
  {{- end }}
{{- end -}}

{{/*
The right to launch tests in one namespace. It takes `root`, `namespace` and `account`.
A test can mount whatever its namespace holds, so that is never the namespace with the ledger and the admin token.
*/}}
{{- define "gpuledger.launcherRole" -}}
{{- if eq .namespace .root.Release.Namespace }}
{{- fail (printf "Tests cannot run in %s, where they could read the ledger and its tokens. Give them a namespace of their own." .namespace) }}
{{- end }}
{{- $name := printf "%s:%s" .root.Release.Namespace .account }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name | quote }}
  namespace: {{ .namespace | quote }}
  labels:
    {{- include "gpuledger.labels" .root | nindent 4 }}
rules:
  - {apiGroups: [batch], resources: [jobs], verbs: [create, list, delete]}
  - {apiGroups: [""], resources: [services, secrets], verbs: [create, list, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
---
{{ include "gpuledger.roleBinding" (merge (dict "name" $name) .) }}
{{- end -}}

{{/* Binds a role to an account of the release. It takes `root`, `name`, `account`, and `namespace` for a Role. */}}
{{- define "gpuledger.roleBinding" -}}
{{- $kind := ternary "ClusterRole" "Role" (empty .namespace) -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ .name | quote }}
  {{- with .namespace }}
  namespace: {{ . | quote }}
  {{- end }}
  labels:
    {{- include "gpuledger.labels" .root | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ .name | quote }}}
subjects:
  - {kind: ServiceAccount, name: {{ .account | quote }}, namespace: {{ .root.Release.Namespace | quote }}}
{{- end -}}
