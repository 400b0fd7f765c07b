{{- /* Helm renders the templates in reverse order of their names, so this comes before any that would trip. */}}
{{- if not (hasKey .Values "controller") }}
{{- fail "--reuse-values leaves out this chart's new defaults. Use --reset-then-reuse-values, or your values file." }}
{{- end }}
