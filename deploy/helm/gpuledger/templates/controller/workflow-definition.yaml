{{- if (.Values.controller).enabled }}
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: workflows.gpuledger.io
  annotations: {helm.sh/resource-policy: keep}
spec:
  group: gpuledger.io
  scope: Namespaced
  names: {kind: Workflow, plural: workflows, singular: workflow, categories: [gpuledger]}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Phase, type: string, jsonPath: .status.phase}
        - {name: Jobs, type: integer, jsonPath: .status.jobCount}
        - {name: Passed, type: integer, jsonPath: .status.passedJobCount}
        - {name: Bus GB/s, type: number, jsonPath: .status.busBandwidthGBps}
        - {name: Goodput, type: number, jsonPath: .status.goodputRatio}
        - {name: Failed, type: string, jsonPath: .status.failedSummary}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          type: object
          description: Shows one category of a Certification's latest run. The controller makes it, and it runs nothing.
          required: [spec]
          properties:
            spec:
              type: object
              required: [certification]
              properties:
                certification: {type: string}
                use: {type: string, description: The test of the catalog.}
                scale: {type: string}
            status:
              type: object
              properties:
                {{- include "gpuledger.statusKeys" . | nindent 16 }}
                jobCount: {type: integer}
                passedJobCount: {type: integer}
                failedNodes: {type: array, items: {type: string}, description: The first 200 nodes that failed.}
                busBandwidthGBps: {type: number, description: The lowest of the jobs.}
                goodputRatio: {type: number, description: The lowest of the jobs.}
                jobs:
                  type: array
                  description: Up to 200 jobs, with those that failed first.
                  items:
                    type: object
                    properties:
                      name: {type: string}
                      phase: {type: string, enum: [Pending, InProgress, Succeeded, Failed]}
                      nodes: {type: string, description: The first ten nodes.}
                      reason: {type: string}
                      message: {type: string}
                      exitCode: {type: integer}
                      restarts: {type: integer}
                      startTime: {type: string, format: date-time}
                      completionTime: {type: string, format: date-time}
                      busBandwidthGBps: {type: number, description: "The peak, in gigabytes a second."}
                      goodputRatio: {type: number, description: The part of training's time that made progress.}
                      avgTFLOPsPerGPU: {type: number}
{{- end }}
