# The server's config file, whole. Where they are left out, the chart fills in apiVersion, kind, cluster.caFile, tls,
# signer, kubernetes and the authorizers' files from the values below.
config: {}

# More files for the config's folder, by name: --set-file 'files.device-ca\.crt=ca.crt'
files: {}

# PEM by region, from `node-authorizer trust aws`. dsa is for the kops route alone.
awsCertificates:
  rsa2048: {}
  dsa: {}

dns:
  # Nodes call node-authorizer-internal.<zone>, which dns-controller or external-dns points at the pods.
  zone: ""

ca:
  # kubeadm, kops: the CA's files on the host, where those put them. The key is root's, so the pod runs as root.
  # host: the same, at hostPaths. secret: tls.crt and tls.key of secretName. none: the controller manager signs.
  # kops-controller: it signs, behind config.nodeup. The pod mounts its serving certificate, and no CA key.
  from: kubeadm
  hostPaths: {cert: "", key: ""}
  secretName: ""

tls:
  # The server's own tls.crt and tls.key. Without it, the CA issues them.
  secretName: ""

# The API server on the pod's own host, so that neither kube-proxy nor DNS is needed. kops uses port 443.
apiServer:
  url: https://127.0.0.1:6443
  serverName: kubernetes.default.svc

kubeadm:
  # Nodes run `kubeadm join`. If a rule gives tokens, this lets them read what kubeadm reads.
  enabled: false

managementCluster:
  # For `vouchedBy: clusterApi`, if the Machines are in another cluster: a Secret whose key `kubeconfig` reaches it.
  secretName: ""

# For the authorizer `external`: a container, with at least an image, that listens at /plugin/plugin.sock.
plugin: {}

admissionPolicy:
  # Holds the server's right to create and delete Secrets in kube-system to its own tokens.
  enabled: true

image:
  # No image is published yet. Build one, push it, and name it here.
  repository: node-authorizer
  # The chart's appVersion by default.
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# For calls to the cloud's APIs. The API server and the metadata services are never called through it.
proxy:
  url: ""
  exclude: []

log:
  level: info
  format: json
  # Also log to node-authorizer.log in this folder of the host. Unless the pod is root, it must exist, for UID 65532.
  hostPath: ""

monitoring:
  # This moves metricsListen from loopback to every address.
  podMonitor: false
  alerts: false
  dashboard: false
  # For the PodMonitor and the PrometheusRule.
  labels: {}

resources:
  requests: {cpu: 50m, memory: 64Mi}
  limits: {memory: 128Mi}
priorityClassName: system-cluster-critical
# All taints: the node may be NotReady, or waiting for its cloud provider or CNI.
tolerations: [{operator: Exists}]
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
      - matchExpressions: [{key: node-role.kubernetes.io/control-plane, operator: Exists}]
      - matchExpressions: [{key: node-role.kubernetes.io/master, operator: Exists}]
      - matchExpressions: [{key: kubernetes.io/role, operator: In, values: [master]}]
nodeSelector: {}
podAnnotations: {}
podLabels: {}
serviceAccountAnnotations: {}
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
