# Generated from the Rust types by `UPDATE_CRDS=1 cargo test --lib crd`.
# Helm does not upgrade CRDs, so every level keeps the fields that this schema does not know.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    helm.sh/resource-policy: keep
    kustomize.toolkit.fluxcd.io/prune: disabled
  name: nodejoins.nodeauthorizer.dev
spec:
  group: nodeauthorizer.dev
  names:
    kind: NodeJoin
    plural: nodejoins
    shortNames:
    - nj
    singular: nodejoin
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.machine
      name: Machine
      type: string
    - jsonPath: .spec.rule
      name: Rule
      type: string
    - jsonPath: .spec.credential
      name: Credential
      type: string
    - jsonPath: .spec.lastJoinAt
      name: Last join
      type: date
    - jsonPath: .spec.revoked.at
      name: Revoked
      type: date
    - jsonPath: .spec.goneAt
      name: Gone
      type: date
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .spec.authorizer
      name: Authorizer
      priority: 1
      type: string
    - jsonPath: .spec.sourceAddress
      name: Source
      priority: 1
      type: string
    - jsonPath: .spec.providerId
      name: Provider ID
      priority: 1
      type: string
    name: v1
    schema:
      openAPIV3Schema:
        description: The record of one node name. It is named after the node.
        properties:
          spec:
            description: Which machine owns a node's name, and the credentials that it was given.
            properties:
              absentSince:
                description: Since when the cloud has not listed the owner.
                format: date-time
                type: string
              adoptedAt:
                description: >-
                  While this is set, a certificate for the name that is not on record counts as
                  the owner's.
                format: date-time
                type: string
              adoptedByRule:
                description: A rule with `adopt` put the owner on record.
                type: boolean
              approval:
                description: A machine that may take the name. Its join uses this up.
                properties:
                  by:
                    type: string
                  enrolment:
                    description: What the admin has given one machine, on top of what its rule gives.
                    properties:
                      addresses:
                        description: What its serving certificate may hold.
                        items:
                          type: string
                        type: array
                      labels:
                        additionalProperties:
                          type: string
                        type: object
                      notes:
                        additionalProperties:
                          type: string
                        description: The file's other columns, by heading.
                        type: object
                      taints:
                        items:
                          additionalProperties:
                            type: string
                          type: object
                        type: array
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  fingerprint:
                    type: string
                  until:
                    description: >-
                      It lapses if the machine has not joined by then. An enrolled machine has no
                      such limit.
                    format: date-time
                    type: string
                required:
                - by
                - fingerprint
                type: object
                x-kubernetes-preserve-unknown-fields: true
              authorizer:
                description: How the machine proved itself at the latest join.
                type: string
              cas:
                description: >-
                  The CAs that the node trusts, and those that issued its certificates, as of its
                  latest join or report.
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
              certificates:
                description: >-
                  Every certificate for the name that had not expired by the latest join, and is
                  not cut off.
                items:
                  description: A certificate that was issued for the name.
                  properties:
                    expiresAt:
                      format: date-time
                      type: string
                    keySha256:
                      description: "In place of the fingerprint: the key of a certificate that has been approved, and may not be signed yet."
                      type: string
                    serial:
                      type: string
                    sha256:
                      description: The fingerprint of the DER, as the API server reports it.
                      type: string
                    usage:
                      description: |-
                        It is client or serving; shared, if every node has its subject, as with kube-proxy's; or foreign, if a node that
                        did not join through this server got it.
                      type: string
                    validFrom:
                      format: date-time
                      type: string
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              credential:
                description: What the latest join gave.
                type: string
              cutOff:
                description: The client certificates of earlier owners, and of earlier secrets.
                items:
                  description: A certificate that was issued for the name.
                  properties:
                    expiresAt:
                      format: date-time
                      type: string
                    keySha256:
                      description: "In place of the fingerprint: the key of a certificate that has been approved, and may not be signed yet."
                      type: string
                    serial:
                      type: string
                    sha256:
                      description: The fingerprint of the DER, as the API server reports it.
                      type: string
                    usage:
                      description: |-
                        It is client or serving; shared, if every node has its subject, as with kube-proxy's; or foreign, if a node that
                        did not join through this server got it.
                      type: string
                    validFrom:
                      format: date-time
                      type: string
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              earlierHeartbeat:
                description: >-
                  The Node's heartbeat at the latest join by nodeup. A different one shows that
                  the kubelet has reported since.
                format: date-time
                type: string
              enrolment:
                description: What the admin has given one machine, on top of what its rule gives.
                properties:
                  addresses:
                    description: What its serving certificate may hold.
                    items:
                      type: string
                    type: array
                  labels:
                    additionalProperties:
                      type: string
                    type: object
                  notes:
                    additionalProperties:
                      type: string
                    description: The file's other columns, by heading.
                    type: object
                  taints:
                    items:
                      additionalProperties:
                        type: string
                      type: object
                    type: array
                type: object
                x-kubernetes-preserve-unknown-fields: true
              exclusions:
                description: The machines that the admin has rejected or retired.
                items:
                  description: A machine that may not join, under any name or rule.
                  properties:
                    change:
                      description: >-
                        The rejection or the retirement. Its machine is a fingerprint, or else a
                        machine's ID.
                      properties:
                        action:
                          type: string
                        at:
                          format: date-time
                          type: string
                        by:
                          type: string
                        controlPlane:
                          description: "In a revocation: the admin has confirmed that a control-plane node is meant."
                          type: boolean
                        detail:
                          description: What exactly was done, where the action alone does not say.
                          type: string
                        machine:
                          description: The machine that it was about, where that is not the owner afterwards.
                          type: string
                        note:
                          type: string
                        providerId:
                          description: "In the revocation of a name that has no owner: the provider ID of its Node."
                          type: string
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    enrolment:
                      description: What a rejected machine was enrolled with, in case it is approved again.
                      properties:
                        addresses:
                          description: What its serving certificate may hold.
                          items:
                            type: string
                          type: array
                        labels:
                          additionalProperties:
                            type: string
                          type: object
                        notes:
                          additionalProperties:
                            type: string
                          description: The file's other columns, by heading.
                          type: object
                        taints:
                          items:
                            additionalProperties:
                              type: string
                            type: object
                          type: array
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    until:
                      format: date-time
                      type: string
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              exposure:
                description: >-
                  What the node's pods gave it access to when it was revoked. Each item is
                  NAMESPACE/NAME.
                properties:
                  eviction:
                    description: The moment from which no pod named the node, by the API server's clock.
                    properties:
                      at:
                        format: date-time
                        type: string
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  pods:
                    items:
                      type: string
                    type: array
                  secrets:
                    items:
                      type: string
                    type: array
                  serviceAccounts:
                    items:
                      type: string
                    type: array
                type: object
                x-kubernetes-preserve-unknown-fields: true
              goneAt:
                description: When the owner was found to be gone.
                format: date-time
                type: string
              history:
                description: The admin's latest changes.
                items:
                  description: A change that an admin made.
                  properties:
                    action:
                      type: string
                    at:
                      format: date-time
                      type: string
                    by:
                      type: string
                    controlPlane:
                      description: "In a revocation: the admin has confirmed that a control-plane node is meant."
                      type: boolean
                    detail:
                      description: What exactly was done, where the action alone does not say.
                      type: string
                    machine:
                      description: The machine that it was about, where that is not the owner afterwards.
                      type: string
                    note:
                      type: string
                    providerId:
                      description: "In the revocation of a name that has no owner: the provider ID of its Node."
                      type: string
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              joinedAt:
                description: When the owner first joined, or was adopted.
                format: date-time
                type: string
              labels:
                additionalProperties:
                  type: string
                description: The values that the rule's labelsFrom gave.
                type: object
              lastJoinAt:
                format: date-time
                type: string
              machine:
                description: The owner. It is empty if the name has none.
                type: string
              mayRepeat:
                description: >-
                  The owner joined with no secret and has not used its token or registered its
                  Node, so it may ask again.
                type: boolean
              mutualTls:
                description: The client certificate that mutual TLS accepted.
                properties:
                  caKeySha256:
                    description: The hash of its CA's key.
                    type: string
                  commonName:
                    type: string
                type: object
                x-kubernetes-preserve-unknown-fields: true
              omittedLabels:
                description: The keys for which the rule's labelsFrom gave null.
                items:
                  type: string
                type: array
              ownedSinceGeneration:
                description: >-
                  The object's generation at which this owner took the name over, if the object
                  is older than that.
                format: int64
                type: integer
              proven:
                description: >-
                  What the proof showed. The ledger keeps it, so that the machine can be judged
                  again without a proof.
                properties:
                  names:
                    additionalProperties:
                      type: string
                    type: object
                  servingNames:
                    items:
                      type: string
                    type: array
                  trustAnchor:
                    type: string
                  values:
                    additionalProperties:
                      items:
                        type: string
                      type: array
                    type: object
                type: object
                x-kubernetes-preserve-unknown-fields: true
              providerId:
                description: The cloud's ID for the Node.
                type: string
              releasedUntil:
                description: Until when a join may bring a new secret.
                format: date-time
                type: string
              replacedTokens:
                description: Tokens that may no longer be used, until they expire.
                items:
                  description: A bootstrap token that was issued for the name.
                  properties:
                    earlierHeartbeat:
                      description: >-
                        The Node's heartbeat when the key was pinned. A different one shows that the
                        kubelet has its certificate.
                      format: date-time
                      type: string
                    expiresAt:
                      format: date-time
                      type: string
                    id:
                      description: The public half of the token, before the dot.
                      type: string
                    keySha256:
                      description: The one public key that this token may have certified, once a CSR has named it.
                      type: string
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              revoked:
                description: The revocation that is in force.
                properties:
                  action:
                    type: string
                  at:
                    format: date-time
                    type: string
                  by:
                    type: string
                  controlPlane:
                    description: "In a revocation: the admin has confirmed that a control-plane node is meant."
                    type: boolean
                  detail:
                    description: What exactly was done, where the action alone does not say.
                    type: string
                  machine:
                    description: The machine that it was about, where that is not the owner afterwards.
                    type: string
                  note:
                    type: string
                  providerId:
                    description: "In the revocation of a name that has no owner: the provider ID of its Node."
                    type: string
                type: object
                x-kubernetes-preserve-unknown-fields: true
              rule:
                description: The rule that admitted the latest join, or that the admin has moved the node to.
                type: string
              secretHash:
                description: A salted hash of the owner's join secret. It is empty if the owner has none.
                type: string
              servingAddresses:
                description: The addresses from a rule's servingAddresses that are pinned to this name.
                items:
                  type: string
                type: array
              sourceAddress:
                description: Where the latest join came from.
                type: string
              startedAt:
                description: When the machine had last started, as of the latest join.
                format: date-time
                type: string
              token:
                description: The one token that may still be used.
                properties:
                  earlierHeartbeat:
                    description: >-
                      The Node's heartbeat when the key was pinned. A different one shows that the
                      kubelet has its certificate.
                    format: date-time
                    type: string
                  expiresAt:
                    format: date-time
                    type: string
                  id:
                    description: The public half of the token, before the dot.
                    type: string
                  keySha256:
                    description: The one public key that this token may have certified, once a CSR has named it.
                    type: string
                type: object
                x-kubernetes-preserve-unknown-fields: true
              unknownCutOffUntil:
                description: Until when a certificate that is not on record is denied.
                format: date-time
                type: string
              voidedSecrets:
                description: The hashes of secrets that the admin has declared stolen.
                items:
                  type: string
                type: array
            type: object
            x-kubernetes-preserve-unknown-fields: true
        required:
        - spec
        type: object
        x-kubernetes-preserve-unknown-fields: true
    selectableFields:
    - jsonPath: .spec.rule
    - jsonPath: .spec.authorizer
    - jsonPath: .spec.credential
    - jsonPath: .spec.machine
    - jsonPath: .spec.providerId
    - jsonPath: .spec.sourceAddress
    - jsonPath: .spec.revoked.action
    served: true
    storage: true
