# Machines that have a certificate from a device CA, whose own certificate is on each control-plane host.
# For nodes that run `kubeadm join`, add `kubeadm: {enabled: true}`.
config:
  cluster:
    name: metal
    apiServer: https://10.20.0.10:6443
    serviceCidr: 10.96.0.0/12
  tls: {names: [join.metal.example, 10.20.0.10]}
  authorizers:
    x509: {caFile: /devices/ca.crt}
  rules:
  - name: workers
    authorizer: x509
    match: {organizationalUnit: workers}
    sourceAddress: 10.20.0.0/16
# Or give it as `files.device-ca.crt`, and that name as caFile.
extraVolumes: [{name: devices, hostPath: {path: /etc/kubernetes/pki/device-ca.crt, type: File}}]
extraVolumeMounts: [{name: devices, mountPath: /devices/ca.crt, readOnly: true}]
