# The server and `nodes revoke` write the policy itself. If the chart did, a GitOps tool would put an old list back.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: node-authorizer-revoked
  labels: {{- include "node-authorizer.labels" . | nindent 4 }}
spec:
  policyName: node-authorizer-revoked
  validationActions: [Deny]
{{- if and .Values.admissionPolicy.enabled (include "node-authorizer.features" . | fromYaml).tokens }}
---
# Whoever may create any Secret in kube-system can make a token in any bootstrap group, or for any service account.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: node-authorizer-tokens
  labels: {{- include "node-authorizer.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], resources: [secrets], operations: [CREATE, UPDATE, DELETE], scope: "*"}
  matchConditions:
  - name: the-server
    expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:node-authorizer'
  - name: not-its-own-key
    expression: request.operation != 'UPDATE' || request.name != 'node-authorizer-tpm'
  variables:
  - name: secret
    expression: "request.operation == 'DELETE' ? oldObject : object"
  validations:
  - message: node-authorizer may create and delete only bootstrap tokens of its own group, with an expiry
    reason: Forbidden
    expression: >-
      variables.secret.type == 'bootstrap.kubernetes.io/token'
      && variables.secret.metadata.name.matches('^bootstrap-token-[a-z0-9]{6}$')
      && has(variables.secret.data)
      && variables.secret.data.all(key, key in
        ['token-id', 'token-secret', 'expiration', 'usage-bootstrap-authentication', 'auth-extra-groups', 'description'])
      && variables.secret.data[?'expiration'].orValue('') != ''
      && variables.secret.data[?'auth-extra-groups'].orValue('') == '{{ b64enc "system:bootstrappers:node-authorizer" }}'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: node-authorizer-tokens
  labels: {{- include "node-authorizer.labels" . | nindent 4 }}
spec:
  policyName: node-authorizer-tokens
  validationActions: [Deny]
{{- end }}
