{{- $config := include "node-authorizer.config" . | fromYaml }}
{{- $hostFiles := include "node-authorizer.hostFiles" . | fromYaml }}
{{- $isRoot := not (empty $hostFiles) }}
{{- /* Only kops-controller's own certificate is mounted, and not the CA's key beside it. Its owner is UID 10011. */}}
{{- $kopsFiles := ternary (list "crt" "key") list (eq .Values.ca.from "kops-controller") }}
{{- $restartOn := pick $config "listen" "metricsListen" "limits" "kubernetes" "kops" }}
{{- with $config.nodeup }}{{ $_ := set $restartOn "nodeup" (.listen | default "[::]:10445") }}{{ end }}
{{- with pick ($config.webhook | default dict) "admission" "admissionPort" }}{{ $_ := set $restartOn "webhook" . }}{{ end }}
{{- $port := regexFind "[0-9]+$" $config.listen }}
{{- $hasChallengeKey := (include "node-authorizer.features" . | fromYaml).makesChallengeKey }}
{{- $forms := ternary .Values.awsCertificates dict (hasKey $config.authorizers "aws") }}
{{- $host := regexReplaceAll ":[0-9]+$" $config.listen "" | trimAll "[]" }}
{{- if has $host (list "" "::" "0.0.0.0") }}{{ $host = "127.0.0.1" }}{{ end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: node-authorizer
  namespace: {{ .Release.Namespace }}
  labels: {{- include "node-authorizer.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "node-authorizer.selector" . | nindent 6 }}
  # The new pod shares the old one's ports until that stops, so the API server is never without a webhook. For the same
  # reason the pod declares no ports: the scheduler would count them as taken.
  updateStrategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels:
        {{- merge (include "node-authorizer.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        # Of the settings that need a restart. The server reloads all others.
        nodeauthorizer.dev/checksum: {{ list $restartOn (ne (toString ($config.lifecycle | default dict).deleteStaleNodes) "false") .Values.apiServer | toJson | sha256sum }}
        {{- with .Values.dns.zone }}
        dns.alpha.kubernetes.io/internal: node-authorizer-internal.{{ . }}
        external-dns.alpha.kubernetes.io/internal-hostname: node-authorizer-internal.{{ . }}
        {{- end }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      hostNetwork: true
      # The host's resolver, since the cluster's DNS runs on the nodes that are waiting to join.
      dnsPolicy: Default
      enableServiceLinks: false
      serviceAccountName: node-authorizer
      {{- range list "priorityClassName" "tolerations" "affinity" "nodeSelector" "imagePullSecrets" }}
      {{- if get $.Values . }}
      {{- pick $.Values . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      securityContext:
        runAsNonRoot: {{ not $isRoot }}
        runAsUser: {{ ternary 0 (ternary 65532 10011 (empty $kopsFiles)) $isRoot }}
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
      - name: node-authorizer
        {{- with .Values.image }}
        image: "{{ .repository }}{{ if .digest }}@{{ .digest }}{{ else }}:{{ .tag | default $.Chart.AppVersion }}{{ end }}"
        imagePullPolicy: {{ .pullPolicy }}
        {{- end }}
        args:
        - server
        - --config=/config/config.yaml
        - --take-over=/run/node-authorizer/started
        {{- if $hasChallengeKey }}
        - --shared-key={{ .Release.Namespace }}/node-authorizer-tpm=/tpm/challenge.key
        {{- end }}
        - --log-level={{ .Values.log.level }}
        - --log-format={{ .Values.log.format }}
        {{- if .Values.log.hostPath }}
        - --log-file=/log/node-authorizer.log
        {{- end }}
        {{- if or .Values.proxy.url .Values.extraEnv }}
        env:
        {{- with .Values.proxy.url }}
        {{- $api := regexReplaceAll ":[0-9]+$" (urlParse $.Values.apiServer.url).host "" | trimAll "[]" }}
        - {name: HTTPS_PROXY, value: {{ quote . }}}
        - {name: NO_PROXY, value: {{ concat (list $api "localhost") $.Values.proxy.exclude | join "," | quote }}}
        {{- end }}
        {{- with .Values.extraEnv }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
        {{- end }}
        startupProbe:
          exec: {command: [node-authorizer, has-started, /run/node-authorizer/started]}
          periodSeconds: 2
          timeoutSeconds: 5
          failureThreshold: 300
        readinessProbe:
          httpGet: {host: {{ quote $host }}, port: {{ $port }}, scheme: HTTPS, path: /readyz}
          periodSeconds: 5
          timeoutSeconds: 3
        livenessProbe:
          httpGet: {host: {{ quote $host }}, port: {{ $port }}, scheme: HTTPS, path: /healthz}
          timeoutSeconds: 5
          failureThreshold: 6
        resources: {{- toYaml .Values.resources | nindent 10 }}
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
        terminationMessagePolicy: FallbackToLogsOnError
        volumeMounts:
        - {name: config, mountPath: /config, readOnly: true}
        - {name: run, mountPath: /run/node-authorizer}
        {{- range $name, $_ := $hostFiles }}
        - {name: {{ replace "." "-" $name }}, mountPath: /ca/{{ $name }}, readOnly: true}
        {{- end }}
        {{- range $kopsFiles }}
        - {name: kops-controller-{{ . }}, mountPath: /kops-controller/tls.{{ . }}, readOnly: true}
        {{- end }}
        {{- if eq .Values.ca.from "secret" }}
        - {name: ca, mountPath: /ca, readOnly: true}
        {{- end }}
        {{- if .Values.tls.secretName }}
        - {name: tls, mountPath: /tls, readOnly: true}
        {{- end }}
        {{- if (.Values.managementCluster | default dict).secretName }}
        - {name: management, mountPath: /management, readOnly: true}
        {{- end }}
        {{- if $hasChallengeKey }}
        - {name: tpm, mountPath: /tpm, readOnly: true}
        {{- end }}
        {{- if .Values.plugin }}
        - {name: plugin, mountPath: /plugin, readOnly: true}
        {{- end }}
        {{- range $form, $_ := $forms }}
        - {name: aws-{{ $form }}, mountPath: /aws-certificates/{{ $form }}, readOnly: true}
        {{- end }}
        {{- if .Values.log.hostPath }}
        - {name: log, mountPath: /log}
        {{- end }}
        {{- with .Values.extraVolumeMounts }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with .Values.plugin }}
      {{- $security := dict "runAsNonRoot" true "runAsUser" 65533 "allowPrivilegeEscalation" false "readOnlyRootFilesystem" true "capabilities" (dict "drop" (list "ALL")) }}
      {{- $container := mergeOverwrite (dict "name" "plugin" "securityContext" $security) (deepCopy .) }}
      {{- $_ := required "plugin.image is required" $container.image }}
      {{- /* The empty folder keeps the server's token, which can approve CSRs, from being mounted here too. */}}
      {{- $mounts := list (dict "name" "plugin" "mountPath" "/plugin") (dict "name" "no-token" "mountPath" "/var/run/secrets/kubernetes.io/serviceaccount" "readOnly" true) }}
      - {{ set $container "volumeMounts" (concat $mounts (.volumeMounts | default list)) | toJson }}
      {{- end }}
      volumes:
      - {name: config, configMap: {name: node-authorizer}}
      - {name: run, emptyDir: {}}
      {{- if .Values.plugin }}
      - {name: plugin, emptyDir: {}}
      - {name: no-token, emptyDir: {}}
      {{- end }}
      {{- if $hasChallengeKey }}
      - {name: tpm, secret: {secretName: node-authorizer-tpm, defaultMode: 0440}}
      {{- end }}
      {{- range $name, $path := $hostFiles }}
      - {name: {{ replace "." "-" $name }}, hostPath: {path: {{ quote $path }}, type: File}}
      {{- end }}
      {{- range $kopsFiles }}
      - {name: kops-controller-{{ . }}, hostPath: {path: /etc/kubernetes/kops-controller/kops-controller.{{ . }}, type: File}}
      {{- end }}
      {{- if eq .Values.ca.from "secret" }}
      - name: ca
        secret:
          secretName: {{ required "ca.from is secret, so set ca.secretName" .Values.ca.secretName | quote }}
          defaultMode: 0440
          items: [{key: tls.crt, path: ca.crt}, {key: tls.key, path: ca.key}]
      {{- end }}
      {{- with .Values.tls.secretName }}
      - {name: tls, secret: {secretName: {{ quote . }}, defaultMode: 0440}}
      {{- end }}
      {{- with (.Values.managementCluster | default dict).secretName }}
      - name: management
        secret: {secretName: {{ quote . }}, defaultMode: 0440, items: [{key: kubeconfig, path: kubeconfig}]}
      {{- end }}
      {{- range $form, $_ := $forms }}
      - {name: aws-{{ $form }}, configMap: {name: node-authorizer-aws-{{ $form }}}}
      {{- end }}
      {{- with .Values.log.hostPath }}
      - {name: log, hostPath: {path: {{ quote . }}, type: {{ ternary "DirectoryOrCreate" "Directory" $isRoot }}}}
      {{- end }}
      {{- with .Values.extraVolumes }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
