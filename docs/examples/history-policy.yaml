# For an install without the chart. It names the account of rbac.yaml.
# The history names the user that the API server has authenticated, and what is in it stays.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: node-authorizer-history
spec:
  failurePolicy: Fail
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    resourceRules:
    - {apiGroups: [nodeauthorizer.dev], apiVersions: [v1], resources: [nodejoins, nodehistories], operations: [CREATE, UPDATE, DELETE], scope: "*"}
  matchConditions:
  - name: not-the-servers-write
    expression: request.operation == 'DELETE' || request.userInfo.username != 'system:serviceaccount:kube-system:node-authorizer'
  variables:
  - {name: user, expression: request.userInfo.username}
  - {name: isServer, expression: "variables.user == 'system:serviceaccount:kube-system:node-authorizer'"}
  - {name: writesRecord, expression: "request.kind.kind == 'NodeJoin' && request.operation != 'DELETE'"}
  - {name: before, expression: "oldObject == null ? dyn({}) : dyn(oldObject).?spec.orValue({})"}
  - {name: after, expression: "object == null ? dyn({}) : dyn(object).?spec.orValue({})"}
  - name: old
    expression: variables.before.?history.orValue([]).map(e, ['at', 'action', 'by', 'note', 'detail', 'machine'].map(key, e[?key].orValue('')))
  - name: all
    expression: variables.after.?history.orValue([]).map(e, ['at', 'action', 'by', 'note', 'detail', 'machine'].map(key, e[?key].orValue('')))
  - {name: added, expression: "variables.all.filter(e, !(e in variables.old))"}
  - {name: lost, expression: "size(variables.old.filter(e, !(e in variables.all)))"}
  # An import brings entries of other users. The history shows them as imported by this one.
  - name: imports
    expression: >-
      size(variables.added) > 0 && variables.added[size(variables.added) - 1] == variables.all[size(variables.all) - 1]
      && variables.all[size(variables.all) - 1][1] == 'import' && variables.all[size(variables.all) - 1][2] == variables.user
  validations:
  # A backup tool creates a record with entries that are older than the object. The history shows those as restored.
  - message: a new entry in a record's history must be in your own name
    reason: Forbidden
    expression: >-
      !variables.writesRecord || variables.imports || variables.added.all(e, e[2] == variables.user || (request.operation == 'CREATE'
      && timestamp(e[0]) < timestamp(dyn(object).metadata.creationTimestamp) - duration('10m')))
  - message: a revocation or an approval must be in your own name
    reason: Forbidden
    expression: >-
      !variables.writesRecord || variables.imports || ['revoked', 'approval'].all(key,
      variables.after[?key].?by.orValue('') in ['', string(variables.user)]
      || ['by', 'fingerprint', 'until', 'at', 'note'].all(field, variables.after[key][?field] == variables.before[?key][?field])
      || (request.operation == 'CREATE' && variables.all.exists(e, e[2] == variables.after[key].by)))
  # An edit that brings no entry gets one from the webhook.
  - message: the end of a revocation or an exclusion must have an entry that says so
    reason: Forbidden
    expression: >-
      !variables.writesRecord || variables.imports || size(variables.added) == 0 || variables.added.exists(e, e[1] == 'edit')
      || ((!has(variables.before.revoked) || has(variables.after.revoked) || variables.added.exists(e, e[1] == 'release'))
      && variables.before.?exclusions.orValue([]).all(old, old in variables.after.?exclusions.orValue([])
      || variables.added.exists(e, e[1] in ['readmit', 'reject', 'retire'] && e[5] == old.change.machine)))
  # A record keeps its latest 32 entries.
  - message: an entry in a record's history cannot be changed or removed
    reason: Forbidden
    expression: >-
      !variables.writesRecord || variables.imports || variables.lost == 0
      || (size(variables.added) > 0 && size(variables.all) >= 32 && variables.lost < size(variables.old)
      && variables.old[variables.lost] == variables.all[0])
  - message: only the server writes the history, apart from an import in your own name
    reason: Forbidden
    expression: >-
      request.kind.kind != 'NodeHistory' || variables.isServer || (request.operation == 'CREATE'
      && request.name.startsWith('imported-') && variables.after.?importedBy.orValue('') == variables.user)
  # A replica of 0.1.0 does not know these fields, and would take such a record for unused.
  - message: the record has an approval or an exclusion, so the server must keep it
    reason: Forbidden
    expression: "!variables.isServer || !(has(variables.before.approval) || has(variables.before.exclusions))"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: node-authorizer-history
spec:
  policyName: node-authorizer-history
  validationActions: [Deny]
