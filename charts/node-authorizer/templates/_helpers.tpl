{{- define "node-authorizer.selector" -}}
app.kubernetes.io/name: node-authorizer
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "node-authorizer.labels" -}}
{{ include "node-authorizer.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* The CA's files on the host, if that is where they are and the signer reads them. */}}
{{- define "node-authorizer.hostFiles" -}}
{{- if not (hasKey ((include "node-authorizer.config" . | fromYaml).signer | default dict) "local") }}
{{- else if eq .Values.ca.from "kubeadm" }}
ca.crt: /etc/kubernetes/pki/ca.crt
ca.key: /etc/kubernetes/pki/ca.key
{{- else if eq .Values.ca.from "kops" }}
ca.crt: /srv/kubernetes/kube-controller-manager/ca.crt
ca.key: /srv/kubernetes/kube-controller-manager/ca.key
{{- else if eq .Values.ca.from "host" }}
ca.crt: {{ required "ca.from is host, so set ca.hostPaths.cert" .Values.ca.hostPaths.cert | quote }}
ca.key: {{ required "ca.from is host, so set ca.hostPaths.key" .Values.ca.hostPaths.key | quote }}
{{- end }}
{{- end }}

{{/* It is empty if every rule only adopts or denies. */}}
{{- define "node-authorizer.admitsJoins" -}}
{{- $rules := .Values.config.rules }}
{{- range ternary $rules (list $rules) (kindIs "slice" $rules) }}
{{- if and (ne (toString .action) "deny") (ne (toJson .credentials) "[]") }}true{{ end }}
{{- end }}
{{- end }}

{{/* The config file: `config`, and the defaults for what it leaves out. src/config/helm.rs has the same defaults. */}}
{{- define "node-authorizer.config" -}}
{{- $config := deepCopy .Values.config }}
{{- range list "cluster" "authorizers" "rules" }}
{{- if not (get $config .) }}{{ fail (printf "config.%s is required: start from a file in the chart's examples/" .) }}{{ end }}
{{- end }}
{{- if $config.standalone }}{{ fail "config.standalone is for one server outside a cluster, and the chart runs several" }}{{ end }}
{{- range ternary $config.rules (list $config.rules) (kindIs "slice" $config.rules) }}
{{- $accounts := (.match | default dict).account | default list }}
{{- range ternary $accounts (list $accounts) (kindIs "slice" $accounts) }}
{{- if and (not (kindIs "string" .)) (ne (len (toJson .)) 12) }}
{{- fail (printf "config.rules: Helm has read an account as the number %s: put its twelve digits in quotes" (toJson .)) }}
{{- end }}
{{- end }}
{{- end }}
{{- $joins := include "node-authorizer.admitsJoins" . }}
{{- $account := "/var/run/secrets/kubernetes.io/serviceaccount" }}
{{- $defaults := dict "apiVersion" "nodeauthorizer.dev/v1" "kind" "Config" "kubernetes" (dict "kubeconfig" "kubeconfig") "tls" dict }}
{{- $_ := set $defaults "signer" (dict "local" (dict "certFile" "/ca/ca.crt" "keyFile" "/ca/ca.key")) }}
{{- if eq .Values.ca.from "none" }}{{ $_ := set $defaults "signer" (dict "kubernetes" dict) }}{{ end }}
{{- if and (eq .Values.ca.from "none") (not $joins) }}{{ $_ := unset $defaults "signer" }}{{ end }}
{{- $isKopsProxy := eq .Values.ca.from "kops-controller" }}
{{- if $isKopsProxy }}
{{- $_ := required "ca.from is kops-controller, so set config.nodeup" $config.nodeup }}
{{- $_ := unset $defaults "signer" }}
{{- end }}
{{- $_ := set $defaults "listen" "[::]:10443" }}
{{- $_ := set $defaults "metricsListen" (ternary "[::]:10444" "127.0.0.1:10444" .Values.monitoring.podMonitor) }}
{{- range $key, $value := $defaults }}
{{- if not (hasKey $config $key) }}{{ $_ := set $config $key $value }}{{ end }}
{{- end }}
{{- $_ := set $config "tls" ($config.tls | default dict) }}
{{- if and .Values.tls.secretName (or $config.tls.names $config.tls.certFile) }}{{ fail "give tls.secretName or config.tls.names, not both" }}{{ end }}
{{- if and .Values.monitoring.alerts (not (or .Values.monitoring.podMonitor .Values.config.metricsListen)) }}
{{- fail "monitoring.alerts needs the metrics to be scraped: set monitoring.podMonitor, or config.metricsListen" }}
{{- end }}
{{- if not $config.cluster.caFile }}{{ $_ := set $config.cluster "caFile" (printf "%s/ca.crt" $account) }}{{ end }}
{{- if not (or $config.tls.names $config.tls.certFile) }}
  {{- if .Values.tls.secretName }}
    {{- $_ := merge $config.tls (dict "certFile" "/tls/tls.crt" "keyFile" "/tls/tls.key") }}
  {{- else if $isKopsProxy }}
    {{- $_ := merge $config.tls (dict "certFile" "/kops-controller/tls.crt" "keyFile" "/kops-controller/tls.key") }}
  {{- else if not (or $joins .Values.dns.zone) }}
  {{- else if hasKey ($config.signer | default (dict "kubernetes" dict)) "kubernetes" }}
    {{- fail "with no CA key the server cannot issue its own certificate: set tls.secretName" }}
  {{- else }}
    {{- $zone := required "set dns.zone, config.tls.names or tls.secretName, for the server's certificate" .Values.dns.zone }}
    {{- $_ := set $config.tls "names" (list (printf "node-authorizer-internal.%s" $zone)) }}
  {{- end }}
{{- end }}
{{- if (.Values.managementCluster | default dict).secretName }}
{{- $_ := set $config "clusterApi" (merge ($config.clusterApi | default dict) (dict "kubeconfig" "/management/kubeconfig")) }}
{{- end }}
{{- if hasKey $config.authorizers "aws" }}
{{- $_ := set $config.authorizers "aws" (merge ($config.authorizers.aws | default dict) (dict "certificates" "/aws-certificates")) }}
{{- end }}
{{- if hasKey $config.authorizers "tpm" }}
{{- $_ := set $config.authorizers "tpm" (merge ($config.authorizers.tpm | default dict) (dict "challengeKeyFile" "/tpm/challenge.key")) }}
{{- $file := toString $config.authorizers.tpm.challengeKeyFile }}
{{- if not (or (hasPrefix "/" $file) (hasKey (.Values.files | default dict) $file)) }}
{{- fail "config.authorizers.tpm.challengeKeyFile: the pod has no such file; leave the key out, and the server makes one" }}
{{- end }}
{{- end }}
{{- if .Values.plugin }}
{{- $external := required "plugin needs config.authorizers.external" $config.authorizers.external }}
{{- $_ := merge $external (dict "socket" "/plugin/plugin.sock") }}
{{- end }}
{{- toYaml $config }}
{{- end }}

{{/* What the config turns on, and so which rights the server gets. */}}
{{- define "node-authorizer.features" -}}
{{- $config := include "node-authorizer.config" . | fromYaml }}
{{- $tokens := false }}
{{- $adopts := false }}
{{- $labels := or ($config.kubelet | default dict).labels ($config.kubelet | default dict).labelsFrom }}
{{- $provisioners := list }}
{{- range ternary $config.rules (list $config.rules) (kindIs "slice" $config.rules) }}
{{- $tokens = or $tokens (and (ne (toString .action) "deny") (regexMatch "token|^null$" (toJson .credentials))) }}
{{- $adopts = or $adopts (eq (toString .adopt) "true") }}
{{- $labels = or $labels (.kubelet | default dict).labels (.kubelet | default dict).labelsFrom }}
{{- $provisioners = append $provisioners (toString .vouchedBy) }}
{{- end }}
tokens: {{ $tokens }}
adopts: {{ $adopts }}
labels: {{ or (not (empty $labels)) (hasKey $config.authorizers "approval") (hasKey $config.authorizers "tpm") }}
readsNodeClaims: {{ has "karpenter" $provisioners }}
{{- $clusterApi := $config.clusterApi | default dict }}
{{- if has "clusterApi" $provisioners }}
{{- $namespace := required "a rule has vouchedBy: clusterApi, so set config.clusterApi.namespace" $clusterApi.namespace }}
readsMachinesIn: {{ ternary $namespace "" (empty $clusterApi.kubeconfig) | quote }}
{{- end }}
approvals: {{ or (hasKey $config.authorizers "approval") (hasKey $config.authorizers "tpm") }}
makesChallengeKey: {{ eq (toString ($config.authorizers.tpm | default dict).challengeKeyFile) "/tpm/challenge.key" }}
signs: {{ not (empty (omit ($config.signer | default dict) "kubernetes")) }}
filesRequests: {{ hasKey ($config.signer | default dict) "kubernetes" }}
admissionWebhooks: {{ ne (toString ($config.webhook | default dict).admission) "false" }}
deletesNodes: {{ and (not (empty (include "node-authorizer.admitsJoins" .))) (ne (toString ($config.lifecycle | default dict).deleteStaleNodes) "false") }}
{{- end }}
