{{/* One agent on each node serves both `monitoring` and `healthChecks`. This gives their joint values, as JSON. */}}
{{- define "gpuledger.agentValues" -}}
{{- $sinks := list }}{{ $options := list }}{{ $env := list }}{{ $clusters := list }}
{{- range list .Values.monitoring (and .Values.healthChecks.enabled .Values.healthChecks) | compact }}
{{- $sinks = concat $sinks (splitList "," (nospace .sink) | compact) }}
{{- $options = concat $options .sinkOpts }}
{{- $env = concat $env .extraEnv }}
{{- $clusters = append $clusters (toString .cluster) }}
{{- end }}
{{- $clusters = compact $clusters | uniq }}
{{- if gt (len $clusters) 1 }}
{{- fail "monitoring.cluster and healthChecks.cluster differ, and a node is in one cluster. Give only one of them." }}
{{- end }}
{{- dict "sinks" (uniq $sinks) "options" (uniq $options) "env" (uniq $env) "cluster" (join "" $clusters) | toJson }}
{{- end -}}

{{/* Fails for a sink that would end the agent on every node. It takes the joint values, and `agent`. */}}
{{- define "gpuledger.checkSinks" -}}
{{- /* extraArgs can give sinks and their options too, as `-o KEY=VALUE` or `--sink-opt=KEY=VALUE`. */}}
{{- $words := concat .options .agent.extraArgs | toStrings | join "\n" }}
{{- $sinks := concat .sinks (regexSplit "[\\s=,]+" (regexFindAll "(?m)^--sink[=\\n].*" $words -1 | join ",") -1) }}
{{- $variables := list }}
{{- range .env }}{{ if or .value .valueFrom }}{{ $variables = append $variables .name }}{{ end }}{{ end }}
{{- $variable := "OTEL_EXPORTER_OTLP_(METRICS_|LOGS_)?ENDPOINT" }}
{{- $hasOption := regexMatch "(?m)(^|=|^-o)otel_endpoint=." $words }}
{{- /* GCM's settings file may hold the options, and the chart cannot read it. */}}
{{- if not (regexMatch "(?m)^--config\\b" $words) }}
{{- if and (has "otel" $sinks) (not $hasOption) (not (regexMatch $variable (join " " $variables))) }}
{{- fail "The sink otel needs an address. Add otel_endpoint=URL to sinkOpts, or OTEL_EXPORTER_OTLP_ENDPOINT to extraEnv." }}
{{- end }}
{{- range $option, $sink := dict "otel_endpoint" "otel" "file_path" "file" }}
{{- if and (regexMatch (printf "(?m)(^|=|^-o)%s=" $option) $words) (not (has $sink $sinks)) }}
{{- fail (printf "The option %s needs its sink. Add %s to monitoring.sink or healthChecks.sink." $option $sink) }}
{{- end }}
{{- end }}
{{- $addresses := regexFindAll "(?m)(^|=|^-o)otel_endpoint=.+" $words -1 }}
{{- range .env }}
{{- if and (has "otel" $sinks) (not $hasOption) .value (regexMatch $variable .name) }}
{{- $addresses = append $addresses (printf "=%v" .value) }}
{{- end }}
{{- end }}
{{- range $addresses }}
{{- /* Kubernetes replaces $(NAME) with a variable, which may hold the whole address. */}}
{{- if not (regexMatch `(?i)=['"]?(https?://|\$\()` .) }}
{{- fail "The address of the sink otel must start with http:// or https://, as in http://otel-collector:4318." }}
{{- end }}
{{- end }}
{{- if has "file" $sinks }}
{{- $path := regexFind "(?m)(^|=|^-o)file_path=.+" $words | splitList "file_path=" | last | trimAll "'\"" }}
{{- if not $path }}
{{- fail "The sink file needs a path. Add file_path=FILE to sinkOpts." }}
{{- end }}
{{- $isWritable := hasPrefix "/tmp/" $path }}
{{- range .agent.extraVolumeMounts }}
{{- $isInside := hasPrefix (printf "%s/" (clean .mountPath)) (printf "%s/" $path) }}
{{- $isWritable = or $isWritable (and $isInside (not .readOnly)) }}
{{- end }}
{{- if not $isWritable }}
{{- fail (printf "The agent cannot write %s. Mount a folder there, with monitoring.extraVolumes and extraVolumeMounts." $path) }}
{{- end }}
{{- end }}
{{- end }}
{{- end -}}

{{/* The labels by which the GPU Operator, Node Feature Discovery and the clouds mark a node that has an NVIDIA GPU. */}}
{{- define "gpuledger.onGpuNodes" -}}
nodeAffinity:
  requiredDuringSchedulingIgnoredDuringExecution:
    nodeSelectorTerms:
      - matchExpressions: [{key: nvidia.com/gpu.present, operator: In, values: ["true"]}]
      - matchExpressions: [{key: nvidia.com/gpu.product, operator: Exists}]
      # By class, since the vendor's id alone may be that of another device.
      - matchExpressions: [{key: feature.node.kubernetes.io/pci-0302_10de.present, operator: In, values: ["true"]}]
      - matchExpressions: [{key: feature.node.kubernetes.io/pci-0300_10de.present, operator: In, values: ["true"]}]
      - matchExpressions: [{key: cloud.google.com/gke-accelerator, operator: Exists}]
      - matchExpressions: [{key: kubernetes.azure.com/accelerator, operator: In, values: [nvidia]}]
      - matchExpressions: [{key: karpenter.k8s.aws/instance-gpu-manufacturer, operator: In, values: [nvidia]}]
      - matchExpressions: [{key: eks.amazonaws.com/instance-gpu-manufacturer, operator: In, values: [nvidia]}]
{{- end -}}

{{- define "gpuledger.healthSettings" -}}
{{- if and .Values.healthChecks.gpuCount (regexMatch "(?m)^[ \\t]*gpus[ \\t]*=" .Values.healthChecks.config) }}
{{- fail "healthChecks.gpuCount and gpus in healthChecks.config are the same setting. Give only one of them." }}
{{- end }}
{{- with .Values.healthChecks.gpuCount }}{{ printf "gpus = %d\n" (int .) }}{{ end }}{{ .Values.healthChecks.config }}
{{- end -}}
