# Helm does not upgrade CRDs, so every level keeps the fields that this schema does not know.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: nodejoins.nodeauthorizer.dev
spec:
  group: nodeauthorizer.dev
  scope: Cluster
  names: {kind: NodeJoin, listKind: NodeJoinList, plural: nodejoins, singular: nodejoin}
  versions:
  - name: v1
    served: true
    storage: true
    additionalPrinterColumns:
    - {name: Machine, type: string, jsonPath: .spec.machine}
    - {name: Rule, type: string, jsonPath: .spec.rule}
    - {name: Credential, type: string, jsonPath: .spec.credential}
    - {name: Last join, type: date, jsonPath: .spec.lastJoinAt}
    - {name: Revoked, type: date, jsonPath: .spec.revoked.at}
    - {name: Gone, type: date, jsonPath: .spec.goneAt}
    - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
    - {name: Authorizer, type: string, jsonPath: .spec.authorizer, priority: 1}
    - {name: Source, type: string, jsonPath: .spec.sourceAddress, priority: 1}
    - {name: Provider ID, type: string, jsonPath: .spec.providerId, priority: 1}
    schema:
      openAPIV3Schema:
        description: Which machine owns a node's name, and the credentials that it was given. Named after the node.
        type: object
        x-kubernetes-preserve-unknown-fields: true
        required: [spec]
        properties:
          spec:
            type: object
            x-kubernetes-preserve-unknown-fields: true
            properties:
              machine: {type: string, description: The owner; empty if the name has none.}
              secretHash: {type: string, description: A salted hash of the owner's join secret.}
              mayRepeat: {type: boolean, description: The owner came by the kops route and has not used its token.}
              voidedSecrets: {type: array, items: {type: string}, description: The hashes of stolen secrets.}
              joinedAt: {type: string, format: date-time, description: The first join.}
              lastJoinAt: {type: string, format: date-time, description: The latest join.}
              authorizer: {type: string, description: How the machine proved itself at the latest join.}
              rule: {type: string, description: The rule that admitted the latest join.}
              credential: {type: string, description: What the latest join gave.}
              sourceAddress: {type: string, description: Where the latest join came from.}
              providerId: {type: string, description: The cloud's ID for the Node.}
              startedAt: {type: string, format: date-time, description: The machine's start as of the latest join.}
              ownedSinceGeneration: {type: integer, format: int64, description: The generation at which this owner took over.}
              adoptedAt: {type: string, format: date-time, description: While it is set an unknown certificate counts as the owner's.}
              absentSince: {type: string, format: date-time, description: Since when the cloud has not listed the owner.}
              goneAt: {type: string, format: date-time, description: When the owner was found to be gone.}
              releasedUntil: {type: string, format: date-time, description: Until when a join may bring a new secret.}
              unknownCutOffUntil: {type: string, format: date-time, description: Until when an unknown certificate is denied.}
              proven:
                description: What the proof showed, for judging the machine again without one.
                type: object
                x-kubernetes-preserve-unknown-fields: true
                properties:
                  values: {type: object, additionalProperties: {type: array, items: {type: string}}}
                  names: {type: object, additionalProperties: {type: string}}
                  servingNames: {type: array, items: {type: string}}
                  trustAnchor: {type: string}
              revoked: &change
                description: A change that the admin made. The one under `revoked` is a revocation that is in force.
                type: object
                x-kubernetes-preserve-unknown-fields: true
                properties:
                  at: {type: string, format: date-time}
                  action: {type: string}
                  by: {type: string}
                  note: {type: string}
                  providerId: {type: string, description: The machine of a revoked Node that has no owner on record.}
              history: {description: The admin's latest changes., type: array, items: *change}
              certificates:
                description: Every certificate of the owner's that had not expired by the latest join.
                type: array
                items: &certificate
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                  properties:
                    usage: {type: string, description: client or serving; or foreign if another node of the name got it.}
                    sha256: {type: string, description: The fingerprint of the DER.}
                    serial: {type: string}
                    keySha256: {type: string, description: The key of a certificate that may not be signed yet.}
                    validFrom: {type: string, format: date-time}
                    expiresAt: {type: string, format: date-time}
              cutOff: {description: The client certificates of earlier owners and secrets., type: array, items: *certificate}
              token: &token
                description: A bootstrap token. Only the one under `token` may still be used.
                type: object
                x-kubernetes-preserve-unknown-fields: true
                properties:
                  id: {type: string, description: The public half of the token.}
                  expiresAt: {type: string, format: date-time}
                  keySha256: {type: string, description: The one public key that the token may have certified.}
                  earlierHeartbeat: {type: string, format: date-time, description: The Node's heartbeat when the key was pinned.}
              replacedTokens:
                description: Tokens that a later join replaced, until they expire.
                type: array
                items: *token
