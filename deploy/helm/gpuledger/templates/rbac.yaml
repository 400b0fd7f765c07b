{{- if include "gpuledger.grantsAccess" . }}
{{- $role := printf "%s:%s" .Release.Namespace (include "gpuledger.name" .) }}
{{- if not .Values.serviceAccountName }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "gpuledger.metadata" . | nindent 2 }}
---
{{- end }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $role | quote }}
  labels:
    {{- include "gpuledger.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [namespaces, nodes, pods]
    verbs: [list, watch]
  - apiGroups: [apps]
    resources: [replicasets]
    verbs: [list, watch]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [list, watch]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims, resourceslices]
    verbs: [list, watch]
  - apiGroups: [kueue.x-k8s.io]
    resources: [clusterqueues, localqueues, resourceflavors, workloads]
    verbs: [list, watch]
  - apiGroups: [jobset.x-k8s.io]
    resources: [jobsets]
    verbs: [list, watch]
  - apiGroups: [ray.io]
    resources: [rayclusters]
    verbs: [list, watch]
  - apiGroups: [kubeflow.org]
    resources: [notebooks]
    verbs: [list, watch]
  {{- with include "gpuledger.leverRules" . | trim }}
  {{- nindent 2 . }}
  {{- end }}
---
{{- $account := .Values.serviceAccountName | default (include "gpuledger.name" .) }}
{{ include "gpuledger.roleBinding" (dict "root" . "name" $role "account" $account) }}
{{- range include "gpuledger.policyTestNamespaces" . | splitList " " | compact | uniq }}
{{- include "gpuledger.launcherRole" (dict "root" $ "namespace" . "account" $account) }}
{{- end }}
{{- end }}
