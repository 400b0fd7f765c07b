{{- /* The keys that a category and the defaults share. A test compares them with a plan's. */}}
{{- define "gpuledger.categoryKeys" -}}
image: {type: string, description: The image that has the test's programs.}
command: {type: array, minItems: 1, items: {type: string}, description: "The command, in place of the catalog's."}
values: {type: object, x-kubernetes-preserve-unknown-fields: true, description: The values of the command's placeholders.}
env: {type: object, additionalProperties: {type: string}, description: Variables for the test. Keep secrets out of them.}
ranks: {type: string, enum: [gpu, node, once], description: "Whether the command starts for each GPU, on each node, or once."}
scale: {type: string, enum: [full, rack, node, diagnose], description: How the nodes are grouped. diagnose isolates faults.}
nodesPerJob: {type: integer, minimum: 1, description: The size of a group at the scale full.}
maxConcurrent: {type: integer, minimum: 1, description: How many jobs may be queued or running.}
iterations: {type: integer, minimum: 1, maximum: 1000, description: How many times each group must pass.}
timeout: {type: string, description: "The time allowed for each launch, such as 30m."}
log: {type: string, enum: [nccl, training, diag], description: "The kind of output. Without it, the exit status decides."}
ncclTest: {type: string, description: "The collective, such as all_reduce."}
covers:
  type: array
  description: The kinds of fault that a pass of your own test ends.
  items: {type: string, enum: [gpu, memory, nvlink, network, pcie, heat]}
profile: {x-kubernetes-preserve-unknown-fields: true, description: "The form of a training log, as a name or a table."}
thresholds: {type: object, x-kubernetes-preserve-unknown-fields: true, description: "Such as min_busbw_gbs: 300."}
stallMultiplier: {type: number, minimum: 1, description: Training has stalled after this many usual steps without one.}
stallGrace: {type: string, description: The time that is added before training counts as stalled.}
startupTimeout: {type: string, description: The time allowed for training to get past its warm-up.}
maxRestarts: {type: integer, minimum: 0, maximum: 1000, description: How often training restarts from a checkpoint.}
{{- end }}

{{- define "gpuledger.statusKeys" -}}
phase: {type: string, enum: [Pending, InProgress, Succeeded, Failed]}
reason: {type: string}
run: {type: string, description: "The id of the latest run in the ledger, for gpuledger certify report."}
startTime: {type: string, format: date-time}
completionTime: {type: string, format: date-time}
failedSummary: {type: string, description: The first few nodes that failed.}
conditions:
  type: array
  description: InProgress, Succeeded and Failed. At most one is true.
  x-kubernetes-list-type: map
  x-kubernetes-list-map-keys: [type]
  items:
    type: object
    required: [type, status]
    properties:
      type: {type: string}
      status: {type: string, enum: ["True", "False"]}
      reason: {type: string}
      message: {type: string}
      lastTransitionTime: {type: string, format: date-time}
      observedGeneration: {type: integer}
{{- end }}

{{- if (.Values.controller).enabled }}
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: certifications.gpuledger.io
  # Removing a definition would delete its objects, with no controller left to stop their jobs.
  annotations: {helm.sh/resource-policy: keep}
spec:
  group: gpuledger.io
  scope: Namespaced
  names: {kind: Certification, plural: certifications, singular: certification, categories: [gpuledger]}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Phase, type: string, jsonPath: .status.phase}
        - {name: Reason, type: string, jsonPath: .status.reason}
        - {name: Nodes, type: integer, jsonPath: .status.nodeCount}
        - {name: Passed, type: integer, jsonPath: .status.passedCount}
        - {name: Failed, type: string, jsonPath: .status.failedSummary}
        - {name: Next, type: string, jsonPath: .status.nextRunTime}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Run, type: string, jsonPath: .status.run, priority: 1}
      schema:
        openAPIV3Schema:
          type: object
          description: Burns in GPU nodes and finds the bad ones, once or on a schedule.
          required: [spec]
          properties:
            metadata:
              type: object
              properties:
                # With a category's name, it makes a Workflow's name of at most 63 characters.
                name: {type: string, maxLength: 35}
            spec:
              type: object
              required: [categories]
              x-kubernetes-validations:
                - rule: self == oldSelf
                  message: A Certification cannot be changed. Delete it, and apply it again.
                - rule: has(self.schedule) || !has(self.timeZone)
                  message: timeZone needs a schedule.
              properties:
                schedule: {type: string, maxLength: 200, description: "When to repeat over free nodes, as for cron."}
                timeZone: {type: string, maxLength: 100, description: The schedule's zone. By default it is UTC.}
                deadline: {type: string, description: The time allowed for a whole run. By default it is 24h.}
                target:
                  type: object
                  description: The nodes to test, which must match every key. By default, all that have GPUs.
                  properties:
                    nodes: {type: array, minItems: 1, items: {type: string}, description: The nodes' names.}
                    labels: {type: object, additionalProperties: {type: string}, description: A glob for each label.}
                    gpuModel: {type: string, description: A glob.}
                    gpusPerNode: {type: integer, minimum: 1, description: Leaves out nodes that have fewer GPUs.}
                    maxNodes: {type: integer, minimum: 1, description: Tests only this many nodes in a run.}
                    cordoned: {type: boolean, description: Also tests cordoned nodes.}
                    topologyKey: {type: string, description: The label that names a node's rack or NVLink domain.}
                    racks:
                      type: object
                      description: The nodes of each rack, in place of topologyKey.
                      additionalProperties: {type: array, items: {type: string}}
                launcher:
                  type: object
                  properties:
                    pollSeconds: {type: number, minimum: 0.1, maximum: 60, description: The time between looks at the jobs.}
                    mpiOptions: {type: array, items: {type: string}, description: Further arguments for mpirun.}
                    gpuResource: {type: string, description: By default it is nvidia.com/gpu.}
                    pod: {type: object, x-kubernetes-preserve-unknown-fields: true, description: Laid over a pod's spec.}
                    container:
                      type: object
                      description: Laid over the test's container.
                      x-kubernetes-preserve-unknown-fields: true
                health:
                  type: object
                  properties:
                    conditions: {type: array, items: {type: string}, description: Node conditions that fail a node.}
                    intervalSeconds: {type: number, minimum: 1, description: The time between checks of the nodes.}
                defaults:
                  type: object
                  description: Keys for every category.
                  properties:
                    {{- include "gpuledger.categoryKeys" . | nindent 20 }}
                categories:
                  type: array
                  description: The tests, in order. Each becomes a Workflow.
                  minItems: 1
                  maxItems: 32
                  items:
                    type: object
                    required: [use]
                    properties:
                      use: {type: string, maxLength: 24, description: "A test of the catalog, such as nccl-all-reduce."}
                      name:
                        type: string
                        description: The end of the Workflow's name. By default it is the test's name.
                        maxLength: 24
                        pattern: "^[a-z0-9]([a-z0-9-]*[a-z0-9])?$"
                      {{- include "gpuledger.categoryKeys" . | nindent 22 }}
            status:
              type: object
              properties:
                {{- include "gpuledger.statusKeys" . | nindent 16 }}
                nodeCount: {type: integer}
                passedCount: {type: integer}
                failedNodes:
                  type: array
                  description: The first 200 nodes that failed.
                  items:
                    type: object
                    properties: {name: {type: string}, reason: {type: string}, message: {type: string}}
                excludedNodes:
                  type: object
                  description: The first 200 nodes of the target that were not tested, each with the reason.
                  additionalProperties: {type: string}
                warnings: {type: array, items: {type: string}}
                nextRunTime: {type: string, format: date-time}
                lastSkip: {type: string, description: Why the schedule's last time passed without a run.}
{{- end }}
