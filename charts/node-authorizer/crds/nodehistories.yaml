# Generated from the Rust types by `UPDATE_CRDS=1 cargo test --lib crd`.
# Helm does not upgrade CRDs, so every level keeps the fields that this schema does not know.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    helm.sh/resource-policy: keep
    kustomize.toolkit.fluxcd.io/prune: disabled
  name: nodehistories.nodeauthorizer.dev
spec:
  group: nodeauthorizer.dev
  names:
    kind: NodeHistory
    plural: nodehistories
    singular: nodehistory
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.since
      name: Since
      type: date
    - jsonPath: .spec.until
      name: Until
      type: date
    name: v1
    schema:
      openAPIV3Schema:
        description: >-
          A part of the history of joins and admins' actions. See `node-authorizer nodes
          history`.
        properties:
          spec:
            description: A part of the history. Read it with `node-authorizer nodes history`.
            properties:
              entries:
                description: One JSON object a line, compressed with zstd, in base64.
                type: string
              importedBy:
                description: The user who imported it.
                type: string
              since:
                description: When it was begun. For an import, the time since which the export was complete.
                format: date-time
                type: string
              until:
                description: When it was last written. For an import, the time of the export.
                format: date-time
                type: string
            type: object
            x-kubernetes-preserve-unknown-fields: true
        required:
        - spec
        type: object
        x-kubernetes-preserve-unknown-fields: true
    served: true
    storage: true
