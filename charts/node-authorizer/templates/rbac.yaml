{{- $on := include "node-authorizer.features" . | fromYaml }}
{{- $server := dict "kind" "ServiceAccount" "name" "node-authorizer" "namespace" .Release.Namespace }}
{{- $tokens := dict "kind" "Group" "apiGroup" "rbac.authorization.k8s.io" "name" "system:bootstrappers:node-authorizer" }}

{{- /* A role and its binding, up to the role's rules. With no namespace, they are the cluster's. */}}
{{- define "node-authorizer.grant" }}
{{- $kind := ternary "ClusterRole" "Role" (empty .namespace) }}
{{- $metadata := merge (pick . "name" "namespace") (dict "labels" (include "node-authorizer.labels" .root | fromYaml)) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{ toJson $metadata }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ .name }}}
subjects: [{{ toJson .to }}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{ toJson $metadata }}
rules:
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: node-authorizer
  namespace: {{ .Release.Namespace }}
  labels: {{- include "node-authorizer.labels" . | nindent 4 }}
  {{- with .Values.serviceAccountAnnotations }}
  annotations: {{ toJson . }}
  {{- end }}

{{- include "node-authorizer.grant" (dict "root" . "name" "node-authorizer" "to" $server) }}
- {apiGroups: [nodeauthorizer.dev], resources: [nodejoins], verbs: [get, list, watch, create, update, delete]}
- {apiGroups: [nodeauthorizer.dev], resources: [decisionlogs], verbs: [get, list, watch, create, patch, delete]}
- {apiGroups: [nodeauthorizer.dev], resources: [nodehistories], verbs: [get, list, create, update, delete]}
{{- if $on.approvals }}
- {apiGroups: [nodeauthorizer.dev], resources: [approvallists], verbs: [get, create, update]}
{{- end }}
- apiGroups: [""]
  resources: [nodes]
  verbs: [get, list{{ if or $on.labels $on.adopts }}, watch{{ end }}{{ if $on.labels }}, patch{{ end }}{{ if $on.deletesNodes }}, delete{{ end }}]
- apiGroups: [certificates.k8s.io]
  resources: [certificatesigningrequests]
  verbs: [list, watch{{ if $on.filesRequests }}, create, get, delete{{ end }}]
- {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests/approval{{ if $on.signs }}, certificatesigningrequests/status{{ end }}], verbs: [update]}
- apiGroups: [certificates.k8s.io]
  resources: [signers]
  resourceNames: [kubernetes.io/kube-apiserver-client-kubelet, kubernetes.io/kubelet-serving]
  verbs: [approve{{ if $on.signs }}, sign{{ end }}]
- {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
- {apiGroups: [discovery.k8s.io], resources: [endpointslices], resourceNames: [kubernetes], verbs: [get]}
- apiGroups: [admissionregistration.k8s.io]
  resources: [validatingadmissionpolicies]
  resourceNames: [node-authorizer-revoked]
  verbs: [get, list, watch, create, update, patch]
{{- if $on.readsNodeClaims }}
- {apiGroups: [karpenter.sh], resources: [nodeclaims], verbs: [list, watch]}
{{- end }}

{{- if $on.admissionWebhooks }}
{{- /* The server makes this role the owner of the webhooks' configuration, so that they are removed together. */}}
{{- include "node-authorizer.grant" (dict "root" . "name" "node-authorizer-webhooks" "to" $server) }}
- apiGroups: [admissionregistration.k8s.io]
  resources: [mutatingwebhookconfigurations]
  resourceNames: [node-authorizer]
  verbs: [get, list, watch, create, update, patch]
- {apiGroups: [rbac.authorization.k8s.io], resources: [clusterroles], resourceNames: [node-authorizer-webhooks], verbs: [get]}
{{- end }}

{{- if $on.makesChallengeKey }}
{{- include "node-authorizer.grant" (dict "root" . "name" "node-authorizer-tpm" "namespace" .Release.Namespace "to" $server) }}
- {apiGroups: [""], resources: [secrets], resourceNames: [node-authorizer-tpm], verbs: [get, update]}
{{- end }}

{{- if $on.readsMachinesIn }}
{{- include "node-authorizer.grant" (dict "root" . "name" "node-authorizer-machines" "namespace" $on.readsMachinesIn "to" $server) }}
- {apiGroups: [cluster.x-k8s.io], resources: [machines, machinepools], verbs: [list, watch]}
{{- end }}

{{- include "node-authorizer.grant" (dict "root" . "name" "node-authorizer-events" "namespace" "default" "to" $server) }}
- {apiGroups: [""], resources: [events], verbs: [create]}

{{- include "node-authorizer.grant" (dict "root" . "name" "node-authorizer-leases" "namespace" "kube-node-lease" "to" $server) }}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get]}

{{- if $on.tokens }}
{{- include "node-authorizer.grant" (dict "root" . "name" "node-authorizer" "namespace" "kube-system" "to" $server) }}
- {apiGroups: [""], resources: [secrets], verbs: [create, delete]}

{{- include "node-authorizer.grant" (dict "root" . "name" "node-authorizer-bootstrap" "to" $tokens) }}
- {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests], verbs: [create, get, list, watch]}
{{- end }}

{{- if and .Values.kubeadm.enabled $on.tokens }}
{{- include "node-authorizer.grant" (dict "root" . "name" "node-authorizer-kubeadm" "namespace" "kube-system" "to" $tokens) }}
- {apiGroups: [""], resources: [configmaps], resourceNames: [kubeadm-config, kubelet-config, kube-proxy], verbs: [get]}

{{- include "node-authorizer.grant" (dict "root" . "name" "node-authorizer-kubeadm" "namespace" "kube-public" "to" $tokens) }}
- {apiGroups: [""], resources: [configmaps], resourceNames: [cluster-info], verbs: [get]}

{{- include "node-authorizer.grant" (dict "root" . "name" "node-authorizer-kubeadm" "to" $tokens) }}
- {apiGroups: [""], resources: [nodes], verbs: [get]}
{{- end }}
