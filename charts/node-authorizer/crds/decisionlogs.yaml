# Generated from the Rust types by `UPDATE_CRDS=1 cargo test --lib crd`.
# Helm does not upgrade CRDs, so every level keeps the fields that this schema does not know.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    helm.sh/resource-policy: keep
    kustomize.toolkit.fluxcd.io/prune: disabled
  name: decisionlogs.nodeauthorizer.dev
spec:
  group: nodeauthorizer.dev
  names:
    kind: DecisionLog
    plural: decisionlogs
    singular: decisionlog
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.updatedAt
      name: Updated
      type: date
    - jsonPath: .spec.completeSince
      name: Complete since
      type: date
    name: v1
    schema:
      openAPIV3Schema:
        description: >-
          One replica's recent decisions, for `node-authorizer why`. Deleting it loses
          nothing else.
        properties:
          spec:
            properties:
              clockSkewSeconds:
                description: The most by which the replica's clock was ahead of another.
                format: int64
                type: integer
              completeSince:
                description: No decision since this time has been dropped.
                format: date-time
                type: string
              decisions:
                items:
                  description: One answer, and how often the same caller and machine got it.
                  properties:
                    at:
                      description: The latest time at which it was given.
                      format: date-time
                      type: string
                    caller:
                      type: string
                    cause:
                      description: The cause in full, which is for the admin only.
                      type: string
                    count:
                      minimum: 0.0
                      type: integer
                    detail:
                      description: What the caller was told.
                      type: string
                    machine:
                      type: string
                    names:
                      description: "If it was given no name: those that a rule could have given it, as far as they were known."
                      items:
                        type: string
                      type: array
                    node:
                      type: string
                    outcome:
                      type: string
                    reason:
                      type: string
                    requestIds:
                      items:
                        type: string
                      type: array
                    rule:
                      type: string
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              droppedUntil:
                description: The time of the latest decision that was dropped for want of room.
                format: date-time
                type: string
              hasStopped:
                type: boolean
              replica:
                properties:
                  apiServers:
                    description: What its latest probe of each API server found.
                    items:
                      description: Which layers of enforcement one API server has in force.
                      properties:
                        address:
                          type: string
                        error:
                          description: Why that is not known.
                          type: string
                        layers:
                          properties:
                            admissionWebhooks:
                              type: boolean
                            authorizationWebhook:
                              type: boolean
                            policy:
                              type: boolean
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  cas:
                    description: The cluster's CAs as one replica sees them, by their IDs.
                    properties:
                      apiServers:
                        additionalProperties:
                          description: Which of the cluster's CAs a machine or a program uses, by their IDs.
                          properties:
                            issuers:
                              description: Those that have issued its certificates.
                              items:
                                type: string
                              type: array
                            trusts:
                              description: It is empty if nothing is known.
                              items:
                                type: string
                              type: array
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        description: What its latest handshake with each API server showed, by address.
                        type: object
                      bundle:
                        additionalProperties:
                          format: date-time
                          type: string
                        description: Those of cluster.caFile, each with the start of its validity.
                        type: object
                      own:
                        description: Which of the cluster's CAs a machine or a program uses, by their IDs.
                        properties:
                          issuers:
                            description: Those that have issued its certificates.
                            items:
                              type: string
                            type: array
                          trusts:
                            description: It is empty if nothing is known.
                            items:
                              type: string
                            type: array
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      signer:
                        description: It is empty if the replica has no CA key.
                        type: string
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  expiries:
                    additionalProperties:
                      format: date-time
                      type: string
                    description: When its own certificate and the CAs expire.
                    type: object
                  isObserving:
                    description: "Whether its config has `mode: observe`."
                    type: boolean
                  isUnready:
                    type: boolean
                  notices:
                    description: What its latest review of the nodes on record found.
                    items:
                      description: Something that the rules now say of some nodes on record.
                      properties:
                        count:
                          minimum: 0.0
                          type: integer
                        kind:
                          type: string
                        nodes:
                          description: The first few of them.
                          items:
                            type: string
                          type: array
                        text:
                          description: The end of a sentence about those nodes.
                          type: string
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  problems:
                    description: Whatever keeps it from serving joins as its config says.
                    items:
                      type: string
                    type: array
                  version:
                    type: string
                  webhookIsCalled:
                    description: Whether an API server has called its webhook in the last 15 minutes.
                    type: boolean
                type: object
                x-kubernetes-preserve-unknown-fields: true
              updatedAt:
                format: date-time
                type: string
            type: object
            x-kubernetes-map-type: atomic
            x-kubernetes-preserve-unknown-fields: true
        required:
        - spec
        type: object
        x-kubernetes-preserve-unknown-fields: true
    served: true
    storage: true
