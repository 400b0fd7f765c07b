image:
  # deploy/publish builds the image, pushes it to your registry, and pushes a chart that names it here.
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
    # true, false, or auto: wherever the Prometheus Operator's definitions are installed.
    enabled: auto
    # Those that your Prometheus selects by. For kube-prometheus-stack, `release` is the name of its Helm release.
    labels:
      release: prometheus
    # By default, those of your Prometheus.
    interval: ""
    scrapeTimeout: ""
    sampleLimit: 0
    # false renames the series' own `namespace` and `job` to exported_namespace and exported_job.
    honorLabels: true
    # A Secret with 32 or more random characters. The service takes them as a token that reads only /metrics.
    # With no name the chart makes one, and keeps it through upgrades.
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
  # With neither this nor a nodeAffinity, the agent runs on the nodes that a known label marks as having a GPU.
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

# The health checks. They run in the same agent, whose other values are under `monitoring` even if that is not enabled.
healthChecks:
  enabled: false
  # These are added to those under `monitoring`.
  sink: ""
  sinkOpts: []
  cluster: ""
  extraEnv: []
  # How many GPUs each node must have. With 0, the number is not stated.
  gpuCount: 0
  # The text of health.toml.
  config: ""
  # Reading the kernel's log makes the agent's container privileged.
  kernelLog: true
  # The folder on each node that keeps its faults and repairs.
  stateDir: /var/lib/gpuledger-health

# Certifications as Kubernetes objects. Whoever may create one can run commands on the nodes.
controller:
  enabled: false
  # The namespaces in which they may run. These must exist, and cannot be the release's own.
  namespaces: []
  # The cluster's name in the ledger. By default, it is the cluster that has most of a run's nodes.
  cluster: ""
  # A claim for the runs' state and logs. By default they are on the ledger's volume. With sharedLedger it is needed.
  existingClaim: ""
  resources:
    requests:
      cpu: 50m
      memory: 256Mi
    limits:
      memory: 2Gi
