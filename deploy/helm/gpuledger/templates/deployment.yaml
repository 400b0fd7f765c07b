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
        {{- $annotations := dict "checksum/settings" (include "gpuledger.settings" . | sha256sum) }}
        {{- $_ := set $annotations "kubectl.kubernetes.io/default-container" "gpuledger" }}
        {{- merge $annotations .Values.podAnnotations | toYaml | nindent 8 }}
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
            {{- include "gpuledger.ledgerEnv" . | nindent 12 }}
            - name: GPULEDGER_ADMIN_TOKEN
              valueFrom:
                secretKeyRef:
                  name: {{ include "gpuledger.adminSecret" . | quote }}
                  key: {{ .Values.adminToken.key | quote }}
            - name: GPULEDGER_METRICS_TOKEN
              valueFrom:
                secretKeyRef:
                  name: {{ include "gpuledger.metricsSecret" . | quote }}
                  key: {{ .Values.metrics.serviceMonitor.tokenSecret.key | quote }}
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          envFrom: {{ include "gpuledger.envFrom" . }}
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
            {{- include "gpuledger.volumeMounts" . | nindent 12 }}
        {{- if (.Values.controller).enabled }}
        - {{ include "gpuledger.controllerContainer" . | indent 10 | trim }}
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
        {{- if (.Values.controller).enabled }}
        - name: controller-token
          secret:
            secretName: {{ include "gpuledger.controllerName" . }}
            # With the keys named, the pod waits until Kubernetes has filled them in.
            items: [{key: token, path: token}, {key: ca.crt, path: ca.crt}, {key: namespace, path: namespace}]
        {{- with .Values.controller.existingClaim }}
        - name: runs
          persistentVolumeClaim:
            claimName: {{ . | quote }}
        {{- end }}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
