apiVersion: nodeauthorizer.dev/v1
kind: Config
cluster:
  name: prod
  apiServer: https://api.internal.prod.example
  caFile: pki/ca.crt
  serviceCidr: 10.96.0.0/12
tls: {names: join.example}
signer:
  local: {certFile: pki/ca.crt, keyFile: pki/ca.key}
kubernetes: {kubeconfig: server.conf}
authorizers:
  aws: {certificates: aws-certificates}
rules:
- name: workers
  authorizer: aws
  match:
    account: "111122223333"
    vpc: vpc-0abc
    instanceProfile: nodes.prod
    tags: {KubernetesCluster: prod}
