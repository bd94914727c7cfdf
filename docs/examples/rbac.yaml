# All that the server and its tokens need, and the binding that puts its list of revoked nodes in force.
apiVersion: v1
kind: ServiceAccount
metadata: {name: node-authorizer, namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: node-authorizer}
rules:
- apiGroups: [nodeauthorizer.dev]
  resources: [nodejoins]
  verbs: [get, list, watch, create, update, delete]
- apiGroups: [""]
  resources: [nodes]
  # patch is for labels, and delete for lifecycle.deleteStaleNodes.
  verbs: [get, list, watch, patch, delete]
# To see whether the kubelet of a machine that the cloud does not list is still running.
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [get]
# For `vouchedBy: karpenter`. For `vouchedBy: clusterApi`, see cluster-api-rbac.yaml.
- apiGroups: [karpenter.sh]
  resources: [nodeclaims]
  verbs: [list, watch]
- apiGroups: [nodeauthorizer.dev]
  resources: [decisionlogs]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [nodeauthorizer.dev]
  resources: [nodehistories]
  verbs: [get, list, create, update, delete]
# For machines that wait for approval.
- apiGroups: [nodeauthorizer.dev]
  resources: [approvallists]
  verbs: [get, create, update]
- apiGroups: [""]
  resources: [events]
  verbs: [create]
- apiGroups: [certificates.k8s.io]
  resources: [certificatesigningrequests]
  # create, get and delete are for the signer `kubernetes` only.
  verbs: [list, watch, create, get, delete]
- apiGroups: [certificates.k8s.io]
  # status, and sign below, are for a signer that has a CA key.
  resources: [certificatesigningrequests/approval, certificatesigningrequests/status]
  verbs: [update]
- apiGroups: [certificates.k8s.io]
  resources: [signers]
  resourceNames: [kubernetes.io/kube-apiserver-client-kubelet, kubernetes.io/kubelet-serving]
  verbs: [approve, sign]
# To see which bindings would approve a CSR.
- apiGroups: [authorization.k8s.io]
  resources: [subjectaccessreviews]
  verbs: [create]
# To find each API server, and check what it enforces.
- apiGroups: [discovery.k8s.io]
  resources: [endpointslices]
  resourceNames: [kubernetes]
  verbs: [get]
- apiGroups: [admissionregistration.k8s.io]
  resources: [validatingadmissionpolicies]
  resourceNames: [node-authorizer-revoked]
  verbs: [get, list, watch, create, update, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: node-authorizer}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: node-authorizer}
subjects: [{kind: ServiceAccount, name: node-authorizer, namespace: kube-system}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: node-authorizer-revoked}
spec: {policyName: node-authorizer-revoked, validationActions: [Deny]}
---
# For the admission webhooks. Deleting this role also deletes their configuration.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: node-authorizer-webhooks}
rules:
- apiGroups: [admissionregistration.k8s.io]
  resources: [mutatingwebhookconfigurations]
  resourceNames: [node-authorizer]
  verbs: [get, list, watch, create, update, patch]
- apiGroups: [rbac.authorization.k8s.io]
  resources: [clusterroles]
  resourceNames: [node-authorizer-webhooks]
  verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: node-authorizer-webhooks}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: node-authorizer-webhooks}
subjects: [{kind: ServiceAccount, name: node-authorizer, namespace: kube-system}]
---
# The rest is for tokens only.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: node-authorizer, namespace: kube-system}
rules:
- apiGroups: [""]
  resources: [secrets]
  verbs: [create, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: node-authorizer, namespace: kube-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: node-authorizer}
subjects: [{kind: ServiceAccount, name: node-authorizer, namespace: kube-system}]
---
# Tokens may file a CSR. Never bind this group to a role that approves one.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: node-authorizer-tokens}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:node-bootstrapper"}
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:bootstrappers:node-authorizer"}]
