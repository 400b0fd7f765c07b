{{- if .Values.service.enabled }}
{{- $shared := .Values.sharedLedger.existingSecret }}
{{- if and (gt (int .Values.replicas) 1) (not $shared) }}
{{- fail "More than one of replicas needs a ledger in PostgreSQL. Set sharedLedger.existingSecret." }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "gpuledger.metadata" . | nindent 2 }}
spec:
  replicas: {{ int .Values.replicas }}
  strategy:
    # A ledger's volume is on one node at a time.
    type: {{ if $shared }}RollingUpdate{{ else }}Recreate{{ end }}
  selector:
    matchLabels:
      {{- include "gpuledger.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "gpuledger.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        {{- $checksum := dict "checksum/settings" (include "gpuledger.settings" . | sha256sum) }}
        {{- merge $checksum .Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      automountServiceAccountToken: {{ include "gpuledger.hasKubernetesSource" . | default "false" }}
      {{- $ownAccount := and (include "gpuledger.grantsAccess" .) (include "gpuledger.name" .) }}
      {{- with .Values.serviceAccountName | default $ownAccount }}
      serviceAccountName: {{ . | quote }}
      {{- end }}
      enableServiceLinks: false
      terminationGracePeriodSeconds: 45
      securityContext: {{ toJson .Values.podSecurityContext }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
      {{- if $shared }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "gpuledger.selector" . | nindent 14 }}
      {{- end }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ . | quote }}
      {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ . | quote }}
        {{- end }}
      {{- end }}
      containers:
        - name: gpuledger
          image: {{ include "gpuledger.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [gpuledger]
          args:
            - serve
            - "--listen={{ .Values.listenAddress }}:8080"
            {{- with .Values.pathPrefix }}
            - "--path-prefix={{ . }}"
            {{- end }}
          env:
            - name: GPULEDGER_LEDGER
              {{- if $shared }}
              # By name, so that a Secret without it starts no pod on an empty ledger of its own.
              valueFrom:
                secretKeyRef:
                  name: {{ $shared | quote }}
                  key: GPULEDGER_LEDGER
            - name: XDG_CACHE_HOME
              value: /var/lib/gpuledger/cache
            - name: GPULEDGER_CACHE_MB
              value: {{ int .Values.sharedLedger.cacheMB | quote }}
              {{- else }}
              value: /var/lib/gpuledger/ledger
              {{- end }}
            - name: GPULEDGER_CONFIG
              value: /etc/gpuledger/gpuledger.toml
            - name: GPULEDGER_ADMIN_TOKEN
              valueFrom:
                secretKeyRef:
                  name: {{ include "gpuledger.adminSecret" . | quote }}
                  key: {{ .Values.adminToken.key | quote }}
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- $ofLedger := ternary list (list (dict "secretRef" (dict "name" $shared))) (empty $shared) }}
          envFrom: {{ concat $ofLedger .Values.envFrom | default list | toJson }}
          ports:
            - name: http
              containerPort: 8080
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 10
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{ toJson .Values.resources }}
          securityContext: {{ toJson .Values.securityContext }}
          volumeMounts:
            - {name: ledger, mountPath: /var/lib/gpuledger}
            - {name: settings, mountPath: /etc/gpuledger, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- range $index, $name := .Values.secrets }}
            - {name: secret-{{ $index }}, mountPath: /var/run/secrets/gpuledger/{{ $name }}, readOnly: true}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: ledger
          {{- if $shared }}
          emptyDir: {}
          {{- else }}
          persistentVolumeClaim:
            claimName: {{ .Values.persistence.existingClaim | default (include "gpuledger.name" .) | quote }}
          {{- end }}
        - name: settings
          configMap:
            name: {{ include "gpuledger.name" . }}
        - name: tmp
          emptyDir: {}
        {{- range $index, $name := .Values.secrets }}
        - name: secret-{{ $index }}
          secret:
            secretName: {{ $name | quote }}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
