{{/*
What each lever needs beyond the source's own rules, as `verb group/resource`. An owner is read with all that may stand
between it and its pods. tests/deploy/test_permissions.py compares this with the levers' own tables.
*/}}
{{- define "gpuledger.leverNeeds" -}}
owners:
  Deployment: [get apps/replicasets, get apps/deployments, patch apps/deployments/scale]
  StatefulSet: [get apps/statefulsets, patch apps/statefulsets/scale]
  LeaderWorkerSet:
    - get /pods
    - get apps/statefulsets
    - get leaderworkerset.x-k8s.io/leaderworkersets
    - patch leaderworkerset.x-k8s.io/leaderworkersets/scale
  Notebook: [get apps/statefulsets, get kubeflow.org/notebooks, patch kubeflow.org/notebooks]
  InferenceService:
    - get apps/replicasets
    - get apps/deployments
    - get serving.knative.dev/revisions
    - get serving.knative.dev/configurations
    - get serving.knative.dev/services
    - get serving.kserve.io/inferenceservices
    - patch serving.kserve.io/inferenceservices
  {{- $workloads := "get kueue.x-k8s.io/workloads, patch kueue.x-k8s.io/workloads" }}
  {{- $jobSets := "get batch/jobs, get jobset.x-k8s.io/jobsets" }}
  Job: [get batch/jobs, patch batch/jobs, {{ $workloads }}]
  JobSet: [{{ $jobSets }}, patch jobset.x-k8s.io/jobsets, {{ $workloads }}]
  TrainJob: [{{ $jobSets }}, get trainer.kubeflow.org/trainjobs, patch trainer.kubeflow.org/trainjobs, {{ $workloads }}]
  PyTorchJob: [get kubeflow.org/pytorchjobs, patch kubeflow.org/pytorchjobs, {{ $workloads }}]
  RayJob: [get batch/jobs, get ray.io/rayclusters, get ray.io/rayjobs, patch ray.io/rayjobs, {{ $workloads }}]
hub: [get /pods]
nodes: [get /nodes, patch /nodes]
holds:
  quota: [create /resourcequotas, get /resourcequotas, delete /resourcequotas, list resource.k8s.io/deviceclasses]
  kueue: [get kueue.x-k8s.io/localqueues, patch kueue.x-k8s.io/localqueues]
  slurm: []
{{- end -}}

{{/* The settings as JSON, if they enforce a policy. */}}
{{- define "gpuledger.enforcingSettings" -}}
{{- if regexMatch "(?m)^[^#\\n]*enforce[\"']?[ \\t]*=[ \\t]*true" .Values.settings }}
{{- /* Through `tpl`, only those who enforce a policy need a Helm that has `fromToml`. */}}
{{- $settings := tpl "{{ fromToml .Values.settings | toJson }}" . }}
{{- with (fromJson $settings).Error }}{{ fail (printf "The settings are not valid TOML: %s" .) }}{{ end }}
{{- $settings }}
{{- end }}
{{- end -}}

{{/* The namespaces in which enforced policies certify the nodes that they have drained, between spaces. */}}
{{- define "gpuledger.policyTestNamespaces" -}}
{{- range (include "gpuledger.enforcingSettings" . | default "{}" | fromJson).policy }}
{{- if and (eq (toJson .enforce) "true") .plan (hasKey $.Values.files (base (toString .plan))) }}
{{- $plan := tpl (printf "{{ get .Values.files %q | fromToml | toJson }}" (base .plan)) $ | fromJson }}
{{- if eq (dig "launcher" "kind" "" $plan) "kubernetes" }}
{{- printf " %s" (dig "launcher" "namespace" $.Release.Namespace $plan) }}
{{- end }}
{{- end }}
{{- end }}
{{- end -}}

{{/* The rules that the enforced policies need. With no such policy there are none. */}}
{{- define "gpuledger.leverRules" -}}
{{- if include "gpuledger.enforcingSettings" . }}
{{- $settings := include "gpuledger.enforcingSettings" . | fromJson }}
{{- $needs := include "gpuledger.leverNeeds" . | fromYaml }}
{{- $wanted := list }}
{{- range $policy := $settings.policy | default list }}
{{- $match := $policy.match | default dict }}
{{- $ofSlurm := pick $match "account" "parent_account" "partition" "qos" "job_name" "reservation" "wckey" }}
{{- if and (eq (toJson $policy.enforce) "true") (not $ofSlurm) }}
{{- if eq $policy.when "over_budget" }}
{{- range $policy.hold | default (list "quota") }}
{{- $wanted = concat $wanted (get $needs.holds . | default list) }}
{{- end }}
{{- else if eq $policy.when "unhealthy" }}
{{- $wanted = concat $wanted $needs.nodes }}
{{- else if eq $policy.when "idle" }}
{{- $globs := ternary $match.owner "*" (hasKey $match "owner") }}
{{- range ternary $globs (list $globs) (kindIs "slice" $globs) | compact }}
{{- /* A glob can fit a kind only if its text before any wildcard does. */}}
{{- $start := regexFind "^[^*?\\[]*" . }}
{{- range $kind, $own := $needs.owners }}
{{- if or (hasPrefix (print $kind "/") $start) (hasPrefix $start (print $kind "/")) }}
{{- $wanted = concat $wanted $own }}
{{- end }}
{{- end }}
{{- end }}
{{- if dig "actions" "hub" list $settings }}
{{- $wanted = concat $wanted $needs.hub }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- if $wanted }}
{{- range append $wanted "get /namespaces" | uniq | sortAlpha }}
{{- $verb := splitList " " . | first }}
{{- $name := splitList " " . | last | splitn "/" 2 }}
- apiGroups: [{{ quote $name._0 }}]
  resources: [{{ $name._1 }}]
  verbs: [{{ $verb }}]
  {{- if and (eq $name._1 "resourcequotas") (ne $verb "create") }}
  resourceNames: [gpuledger-budget]
  {{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- end -}}
