# Generated from the Rust types by `UPDATE_CRDS=1 cargo test --lib crd`.
# Helm does not upgrade CRDs, so every level keeps the fields that this schema does not know.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    helm.sh/resource-policy: keep
    kustomize.toolkit.fluxcd.io/prune: disabled
  name: approvallists.nodeauthorizer.dev
spec:
  group: nodeauthorizer.dev
  names:
    kind: ApprovalList
    plural: approvallists
    singular: approvallist
  scope: Cluster
  versions:
  - name: v1
    schema:
      openAPIV3Schema:
        description: The machines that wait for approval. See `node-authorizer nodes pending`.
        properties:
          spec:
            properties:
              approved:
                additionalProperties:
                  properties:
                    by:
                      type: string
                    name:
                      type: string
                    until:
                      description: The approval lapses if the machine has not joined by then.
                      format: date-time
                      type: string
                  required:
                  - by
                  - name
                  - until
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: object
              pending:
                additionalProperties:
                  properties:
                    authorizer:
                      type: string
                    caller:
                      type: string
                    claim:
                      description: What the machine says of itself. Nothing has checked it.
                      type: string
                    firstAskedAt:
                      format: date-time
                      type: string
                    lastAskedAt:
                      format: date-time
                      type: string
                  required:
                  - authorizer
                  - caller
                  - claim
                  - firstAskedAt
                  - lastAskedAt
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: object
              rejected:
                additionalProperties:
                  properties:
                    by:
                      type: string
                    until:
                      format: date-time
                      type: string
                  required:
                  - by
                  - until
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: object
            type: object
            x-kubernetes-preserve-unknown-fields: true
        required:
        - spec
        type: object
        x-kubernetes-preserve-unknown-fields: true
    served: true
    storage: true
