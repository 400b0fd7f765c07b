{{- if (.Values.controller).enabled }}
{{- if not .Values.service.enabled }}
{{- fail "The controller runs in the service's pod. Set service.enabled." }}
{{- end }}
{{- if not .Values.controller.namespaces }}
{{- fail "Say where Certifications may run, such as with --set 'controller.namespaces={burn-in}'." }}
{{- end }}
{{- if and .Values.sharedLedger.existingSecret (not .Values.controller.existingClaim) }}
{{- fail "With a shared ledger, a run could not resume in another pod. Set controller.existingClaim to a ReadWriteMany claim." }}
{{- end }}
{{- $account := include "gpuledger.controllerName" . }}
{{- $metadata := merge (dict "name" $account) (include "gpuledger.metadata" . | fromYaml) }}
{{- $role := printf "%s:%s" .Release.Namespace $account }}
apiVersion: v1
kind: ServiceAccount
metadata: {{ toJson $metadata }}
automountServiceAccountToken: false
---
# Kubernetes fills this in. A projected token can only be of the pod's own account.
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
metadata: {{ merge (dict "annotations" (dict "kubernetes.io/service-account.name" $account)) $metadata | toJson }}
{{- if .Values.rbac.create }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $role | quote }}
  labels:
    {{- include "gpuledger.labels" . | nindent 4 }}
rules:
  # In all namespaces, to say why one in the wrong place does not run, and to let a deleted namespace go.
  - {apiGroups: [gpuledger.io], resources: [certifications], verbs: [list, patch]}
  - {apiGroups: [gpuledger.io], resources: [workflows], verbs: [list, create, patch]}
  - {apiGroups: [gpuledger.io], resources: [certifications/status, workflows/status], verbs: [update]}
  # Pods show which nodes are free.
  - {apiGroups: [""], resources: [nodes, pods], verbs: [list]}
  - {apiGroups: [""], resources: [namespaces], verbs: [get]}
---
{{ include "gpuledger.roleBinding" (dict "root" . "name" $role "account" $account) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{ toJson $metadata }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, update], resourceNames: [gpuledger-controller]}
---
{{ include "gpuledger.roleBinding" (dict "root" . "name" $account "account" $account "namespace" .Release.Namespace) }}
{{- range .Values.controller.namespaces }}
{{- include "gpuledger.launcherRole" (dict "root" $ "namespace" . "account" $account) }}
{{- end }}
{{- end }}
{{- end }}
