image:
  # Build deploy/Dockerfile, push it to your registry, and name it here.
  repository: gpuledger
  # By default, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The text of gpuledger.toml: --set-file settings=gpuledger.toml
settings: ""
# Files that the settings name, such as teams.csv, by their names. They are put beside the settings.
files: {}
# Names of Secrets. The settings find a key of one at /var/run/secrets/gpuledger/NAME/KEY.
secrets: []
# As for any container: for the secrets that the settings name with `_env`, and for GPULEDGER_WAREHOUSE_URL.
env: []
envFrom: []

# The first sign-in. With no existingSecret the chart makes a token, and keeps it through upgrades.
adminToken:
  existingSecret: ""
  key: token

# Such as /gpus.
pathPrefix: ""
# "[::]" in an IPv6 cluster.
listenAddress: 0.0.0.0

service:
  # false leaves only the node agent.
  enabled: true
  type: ClusterIP
  port: 8080
  annotations: {}

ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  annotations: {}

# A ledger in PostgreSQL, which `gpuledger create` or `gpuledger move` has made. The chart then makes no volume.
sharedLedger:
  # A Secret of variables: GPULEDGER_LEDGER, the URL; and as needed PGPASSWORD, AWS_ACCESS_KEY_ID and so on.
  existingSecret: ""
  # Each pod's copies of files on S3, in an emptyDir.
  cacheMB: 5000
# More than one needs sharedLedger.
replicas: 1
# For a role that reaches the bucket, in place of keys.
serviceAccountName: ""
rbac:
  # If the settings have a [[source]] with `kubernetes = true`, let the pod list and watch what that source reads.
  # It may write only what the levers of the policies with `enforce = true` need.
  create: true

# Without sharedLedger, the ledger needs a block or local volume, not NFS. The claim outlives the release.
persistence:
  existingClaim: ""
  storageClass: ""
  size: 50Gi

metrics:
  serviceMonitor:
    enabled: false
    interval: 1m
    # Those that your Prometheus selects by, such as `release: kube-prometheus-stack`.
    labels: {}
    # A Secret with a token from `gpuledger token create --finance`. With no name, the admin token is used.
    tokenSecret:
      name: ""
      key: token

resources:
  requests:
    cpu: 500m
    memory: 1Gi
  limits:
    memory: 4Gi

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]

podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
extraVolumes: []
extraVolumeMounts: []

# The node agent, with the values of GCM's chart.
monitoring:
  enabled: false
  # One or several, such as "prometheus,otel". By default, stdout.
  sink: ""
  sinkOpts: []
  cluster: ""
  # Seconds. Windows are as long as this or as --push-interval, whichever is longer.
  interval: 60
  extraArgs: []
  extraEnv: []
  # Reading MIG slices from a container takes the SYS_ADMIN capability.
  mig: false
  # "nvidia", where that is not the default runtime.
  runtimeClassName: ""
  kubeletDir: /var/lib/kubelet
  podLogsDir: /var/log/pods
  podMonitor:
    enabled: false
    labels: {}
  # On a node with no GPU the agent exits, so select those that have one: {nvidia.com/gpu.present: "true"}.
  nodeSelector: {}
  affinity: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists}
  resources:
    requests:
      cpu: 10m
      memory: 96Mi
    limits:
      memory: 256Mi
  extraVolumes: []
  extraVolumeMounts: []

# Taken so that GCM's commands install. This chart has no health checks.
healthChecks:
  enabled: false
