# Without a config file, a kubelet lets anyone run commands in its pods. With one, its defaults are safe.
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication:
  x509: {clientCAFile: /var/lib/node-authorizer/ca.crt}
# As kubeadm sets it. `node-join install` overrides this if the container runtime uses cgroupfs.
cgroupDriver: systemd
clusterDomain: cluster.local
rotateCertificates: true
