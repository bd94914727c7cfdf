# kubeadm or Cluster API on EC2. For kops, add `ca: {from: kops}` and `apiServer: {url: "https://127.0.0.1"}`.
# For nodes that run `kubeadm join`, add `kubeadm: {enabled: true}`.
dns: {zone: prod.example}
config:
  cluster:
    name: prod
    apiServer: https://api.internal.prod.example:6443
    serviceCidr: 10.96.0.0/12
  authorizers:
    # This needs no regional certificate. For identity documents, add `aws: {}` and awsCertificates.
    aws-sts: {}
  rules:
  - name: workers
    authorizer: aws
    match:
      account: "111122223333"
      region: eu-west-1
      vpc: vpc-0abc
      instanceProfile: nodes.prod
