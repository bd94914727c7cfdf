{{- $labels := merge (include "node-authorizer.labels" . | fromYaml) .Values.monitoring.labels }}
{{- $metadata := dict "name" "node-authorizer" "namespace" .Release.Namespace "labels" $labels }}
{{- if .Values.monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{ toJson $metadata }}
spec:
  selector:
    matchLabels: {{- include "node-authorizer.selector" . | nindent 6 }}
  {{- $port := regexFind "[0-9]+$" (include "node-authorizer.config" . | fromYaml).metricsListen }}
  # The pod declares no ports, so the address is made from its IPv4 or IPv6 address.
  podMetricsEndpoints:
  - relabelings:
    - {sourceLabels: [__meta_kubernetes_pod_container_name], regex: node-authorizer, action: keep}
    - {sourceLabels: [__meta_kubernetes_pod_ip], regex: "([^:]+)", targetLabel: __address__, replacement: "${1}:{{ $port }}"}
    - {sourceLabels: [__meta_kubernetes_pod_ip], regex: "(.*:.*)", targetLabel: __address__, replacement: "[${1}]:{{ $port }}"}
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{ toJson $metadata }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: node-authorizer-dashboard
  namespace: {{ .Release.Namespace }}
  labels: {{ merge (dict "grafana_dashboard" "1") $labels | toJson }}
data:
  node-authorizer.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
