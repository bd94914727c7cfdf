openapi: 3.1.0
info:
  title: node-authorizer
  version: "1"
  description: protocol.md explains the fields, the reasons and the limits. Later versions add fields and reasons.
  license: {name: Apache-2.0, identifier: Apache-2.0}
servers: [{url: "https://join.example:10443"}]
paths:
  /v1/join:
    post:
      summary: Join, for certificates or a token
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/JoinRequest"}}}
      responses:
        "200":
          description: Admitted
          headers: {Request-Id: {required: true, schema: {type: string}}}
          content: {application/json: {schema: {$ref: "#/components/schemas/JoinReply"}}}
        default: {$ref: "#/components/responses/Problem"}
  /v1/kubeconfig/{authorizer}:
    post:
      summary: Join with plain curl, for a bootstrap kubeconfig
      parameters:
      - {name: authorizer, in: path, required: true, schema: {$ref: "#/components/schemas/Authorizer"}}
      - {name: Join-Secret, in: header, required: true, schema: {$ref: "#/components/schemas/JoinSecret"}}
      - {name: nodeName, in: query, description: For alwaysallow, schema: {type: string}}
      requestBody:
        description: The proof, as the metadata service served it
        content: {"*/*": {schema: {type: string}}}
      responses:
        "200":
          description: Admitted
          headers:
            Node-Name: {required: true, schema: {type: string}}
            Provider-Id: {required: true, schema: {type: string}}
            Node-Taints: {required: true, schema: {type: string}}
          content: {application/yaml: {schema: {type: object}}}
        default: {$ref: "#/components/responses/Problem"}
  /v1/bind:
    post:
      summary: Give a record its first join secret, or a certificate that it lacks
      security: [{kubelet: []}]
      requestBody:
        required: true
        content:
          application/json:
            schema: {type: object, required: [joinSecret], properties: {joinSecret: {$ref: "#/components/schemas/JoinSecret"}}}
      responses:
        "200":
          description: The record has this secret
          content: {application/json: {schema: {$ref: "#/components/schemas/Bound"}}}
        default: {$ref: "#/components/responses/Problem"}
  /v1/cas:
    post:
      summary: Report the CAs that the node uses
      security: [{kubelet: []}]
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [trusts]
              properties: {trusts: {type: array, items: {type: string}}, servingCertificate: {type: [string, "null"]}}
      responses:
        "200":
          description: Which of its certificates are from a CA that no longer signs
          content: {application/json: {schema: {$ref: "#/components/schemas/Replacements"}}}
        default: {$ref: "#/components/responses/Problem"}
  /v1/kubelet:
    get:
      summary: The node's kubelet settings
      security: [{kubelet: []}]
      responses:
        "200":
          description: What its rule gives now
          content: {application/json: {schema: {$ref: "#/components/schemas/Kubelet"}}}
        default: {$ref: "#/components/responses/Problem"}
  /v1/kubelet-failure:
    post:
      summary: Report why a machine that has joined has no running kubelet
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [nodeName, joinSecret, cause]
              properties: {nodeName: {type: string}, joinSecret: {type: string}, cause: {type: string}}
      responses:
        "200":
          description: Noted
          content: {application/json: {schema: {$ref: "#/components/schemas/Empty"}}}
        default: {$ref: "#/components/responses/Problem"}
  /v1/info:
    get:
      summary: What a node needs before it asks
      responses:
        "200":
          description: Public facts
          content: {application/json: {schema: {$ref: "#/components/schemas/Info"}}}
  /v1/node-join/{arch}:
    get:
      summary: The static client
      parameters:
      - {name: arch, in: path, required: true, description: As `uname -m` or Go prints it, schema: {type: string}}
      responses:
        "200":
          description: The program. It is compressed if `Accept-Encoding` lists `gzip`
          content: {application/octet-stream: {schema: {type: string, format: binary}}}
        default: {$ref: "#/components/responses/Problem"}
  /v1/webhook/authorize:
    post:
      summary: The API server's authorization webhook
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/SubjectAccessReview"}}}
      responses:
        "200":
          description: Denied, or no opinion
          content: {application/json: {schema: {$ref: "#/components/schemas/SubjectAccessReview"}}}
        default: {$ref: "#/components/responses/Problem"}
  /healthz:
    get:
      responses:
        "200": {description: The process serves, content: {text/plain: {schema: {type: string}}}}
  /readyz:
    get:
      responses:
        "200": {description: Joins can succeed, content: {text/plain: {schema: {type: string}}}}
        "503": {description: The ledger or the CA cannot be used, content: {text/plain: {schema: {type: string}}}}
  /authorize/{hostname}:
    post:
      summary: Join as the kops client does
      tags: [kops]
      parameters: [{name: hostname, in: path, required: true, schema: {type: string}}]
      requestBody:
        content:
          application/json:
            schema: {type: object, properties: {Document: {type: string, contentEncoding: base64}}}
      responses:
        "200":
          description: Admitted
          content: {application/json: {schema: {$ref: "#/components/schemas/Registration"}}}
        default: {$ref: "#/components/responses/Problem"}
  /health:
    get:
      tags: [kops]
      responses:
        "200": {description: The process serves, content: {text/plain: {schema: {type: string}}}}
  /metrics:
    get:
      tags: [kops]
      responses:
        "200": {description: The same as on metricsListen, content: {application/openmetrics-text: {schema: {type: string}}}}
tags: [{name: kops, description: Only with the kops flags or the config key `kops`}]

components:
  securitySchemes:
    kubelet: {type: mutualTLS, description: The node's current kubelet certificate}
  responses:
    Problem:
      description: 400, 403, 404, 405 and 413 are final. Any other status is a retry, and has Retry-After.
      headers:
        Request-Id: {required: true, schema: {type: string}}
        Retry-After: {schema: {type: integer}}
      content: {application/problem+json: {schema: {$ref: "#/components/schemas/Problem"}}}
  schemas:
    Authorizer: {type: string, enum: [alwaysallow, approval, aws, aws-sts, azure, external, gce, tpm, x509]}
    JoinSecret: {type: string, minLength: 16, maxLength: 256}
    JoinRequest:
      type: object
      required: [authorizer, joinSecret]
      properties:
        authorizer: {$ref: "#/components/schemas/Authorizer"}
        proof: {type: string}
        nodeName: {type: string}
        credential: {type: string, enum: [certificate, token], default: certificate}
        clientCsr: {type: string}
        servingCsr: {type: string}
        joinSecret: {$ref: "#/components/schemas/JoinSecret"}
        challengeState: {type: string, description: In a second round only. The state of the challenge that the proof answers}
    JoinReply:
      type: object
      required: [nodeName, providerId, apiServer, caBundle, expiresAt]
      oneOf: [{required: [clientCertificate]}, {required: [token]}]
      properties:
        nodeName: {type: string}
        providerId: {type: string}
        apiServer: {type: string, format: uri}
        caBundle: {type: string}
        expiresAt: {type: string, format: date-time}
        clientCertificate: {type: string}
        servingCertificate: {type: string}
        token: {type: string, pattern: '^[a-z0-9]{6}\.[a-z0-9]{16}$'}
        kubelet: {$ref: "#/components/schemas/Kubelet"}
    Kubelet:
      type: object
      properties:
        config: {type: object}
        labels: {type: object, additionalProperties: {type: string}}
        taints:
          type: array
          items:
            type: object
            required: [key, effect]
            properties: {key: {type: string}, value: {type: string}, effect: {type: string}}
    Empty: {type: object, properties: {}}
    Replacements:
      type: object
      required: [replaceClient, replaceServing]
      properties: {replaceClient: {type: boolean}, replaceServing: {type: boolean}}
    Bound:
      type: object
      required: [nodeName, providerId]
      properties: {nodeName: {type: string}, providerId: {type: string}}
    Info:
      type: object
      required: [clusterName, caBundle, authorizers, version, sourceAddress]
      properties:
        clusterName: {type: string}
        apiServer: {type: string}
        caBundle: {type: string}
        authorizers: {type: array, items: {type: string}}
        version: {type: string}
        sourceAddress: {type: string}
    SubjectAccessReview:
      description: As in authorization.k8s.io/v1
      type: object
      properties: {apiVersion: {type: string}, kind: {type: string}, spec: {type: object}, status: {type: object}}
    Registration:
      type: object
      required: [Spec, Status]
      properties:
        Spec:
          type: object
          properties: {NodeName: {type: string}, RemoteAddr: {type: string}, Request: {type: string, contentEncoding: base64}}
        Status:
          type: object
          properties: {Allowed: {type: boolean}, Token: {type: string}, Reason: {type: string}}
    Problem:
      type: object
      required: [title, status, reason, detail, requestId]
      properties:
        title: {type: string}
        status: {type: integer}
        reason: {type: string}
        detail: {type: string}
        requestId: {type: string}
        challenge:
          description: With the reason challenge
          type: object
          properties: {data: {type: string}, state: {type: string}}
        expected:
          description: With csr-mismatch
          type: object
          properties: {nodeName: {type: string}, servingNames: {type: array, items: {type: string}}}
