apiVersion: v1
kind: ConfigMap
metadata:
  name: node-authorizer
  namespace: {{ .Release.Namespace }}
  labels: {{- include "node-authorizer.labels" . | nindent 4 }}
data:
  config.yaml: |
    {{- include "node-authorizer.config" . | nindent 4 }}
  kubeconfig: |
    apiVersion: v1
    kind: Config
    clusters:
    - name: local
      cluster:
        server: {{ .Values.apiServer.url | quote }}
        {{- with .Values.apiServer.serverName }}
        tls-server-name: {{ quote . }}
        {{- end }}
        certificate-authority: /var/run/secrets/kubernetes.io/serviceaccount/ca.crt
    users: [{name: pod, user: {tokenFile: /var/run/secrets/kubernetes.io/serviceaccount/token}}]
    contexts: [{name: local, context: {cluster: local, user: pod}}]
    current-context: local
  {{- with .Values.files }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- if hasKey .Values.config.authorizers "aws" }}
{{- range $form, $regions := .Values.awsCertificates }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: node-authorizer-aws-{{ $form }}
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "node-authorizer.labels" $ | nindent 4 }}
{{- with $regions }}
data:
  {{- range $region, $pem := . }}
  {{ $region }}.pem: {{ quote $pem }}
  {{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- if (include "node-authorizer.features" . | fromYaml).makesChallengeKey }}
---
# The first replica to start puts a key in this. Whoever has that key can join as any TPM.
apiVersion: v1
kind: Secret
metadata:
  name: node-authorizer-tpm
  namespace: {{ .Release.Namespace }}
  labels: {{- include "node-authorizer.labels" . | nindent 4 }}
type: Opaque
{{- end }}
