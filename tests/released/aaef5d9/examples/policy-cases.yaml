- name: a GPU instance
  authorizer: aws
  machine: &worker
    account: "111122223333"
    instanceProfile: nodes.prod
    instanceType: g6.xlarge
    privateDnsName: ip-10-0-0-5.ec2.internal
    addresses: 10.0.0.5
  expect: {outcome: allow, rule: gpu, nodeName: ip-10-0-0-5.ec2.internal}
- name: any other worker
  authorizer: aws
  machine: {<<: *worker, instanceType: m7g.large}
  expect: {rule: workers, lifetime: 720h0m0s, servingNames: [10.0.0.5, ip-10-0-0-5.ec2.internal]}
- name: a spot instance
  authorizer: aws
  machine: {<<: *worker, instanceType: m7g.large, lifecycle: spot}
  expect:
    kubelet:
      labels: {example.com/capacity: spot, example.com/team: null}
- name: an instance of the banned image
  authorizer: aws
  machine: {<<: *worker, image: ami-0bad}
  expect: {reason: denied-by-rule, rule: banned-image}
- name: a retired worker
  authorizer: aws
  machine: {<<: *worker, instanceType: m7g.large, tags: {retired: 2026}}
  expect: {reason: no-rule-matched}
- name: a proof from elsewhere
  authorizer: aws
  machine: *worker
  request: {sourceAddress: 10.0.9.9}
  expect: {rule: gpu, reason: wrong-source-address}
- name: an instance that started yesterday
  authorizer: aws
  machine: {<<: *worker, ageSeconds: 86400}
  expect: {reason: join-window-closed}
- name: a server in the rack
  authorizer: x509
  machine: {commonName: metal-7, organizationalUnit: workers}
  expect: {rule: metal, nodeName: metal-7}
- name: a laptop from the same CA
  authorizer: x509
  machine: {commonName: laptop-7, organizationalUnit: workers}
  expect: {outcome: deny}
