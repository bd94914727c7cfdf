# The worked examples of docs/tasks/change-rules.md. policy-cases.yaml tests them.
apiVersion: nodeauthorizer.dev/v1
kind: Config
cluster: {name: prod, apiServer: "https://api.internal.prod.example", caFile: pki/ca.crt, serviceCidr: 10.96.0.0/12}
tls: {names: join.example}
signer:
  local: {certFile: pki/ca.crt, keyFile: pki/ca.key}
authorizers:
  aws: {certificates: aws-certificates}
  x509: {caFile: device-ca.crt}
kubelet:
  config: {maxPods: 58}
  labels: {node-role.kubernetes.io/worker: ""}
rules:
- name: banned-image
  authorizer: aws
  action: deny
  match: {image: ami-0bad}
- name: gpu
  authorizer: aws
  match: &nodes {account: "111122223333", instanceProfile: nodes.prod}
  when: machine.instanceType.startsWith('g')
  kubelet:
    taints: {key: nvidia.com/gpu, effect: NoSchedule}
- name: private-only
  shadow: true
  authorizer: aws
  match: *nodes
  sourceAddress: 10.0.0.0/16
- name: workers
  authorizer: aws
  match: *nodes
  when: "!('retired' in machine.tags)"
  kubelet:
    labelsFrom:
      example.com/capacity: machine.lifecycle
      example.com/team: "'team' in machine.tags && machine.tags.team.matches('^[a-z]{1,63}$') ? machine.tags.team : null"
- name: metal
  authorizer: x509
  match: {organizationalUnit: workers}
  when: machine.commonName.matches('^metal-[0-9]+$') && request.credential == 'certificate'
