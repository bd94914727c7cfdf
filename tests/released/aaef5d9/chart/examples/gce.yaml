# kubeadm or Cluster API on Compute Engine, with nodes that run `kubeadm join`.
dns: {zone: prod.example}
kubeadm: {enabled: true}
config:
  cluster:
    name: prod
    apiServer: https://api.internal.prod.example:6443
    serviceCidr: 10.96.0.0/12
  authorizers:
    gce: {}
  rules:
  - name: workers
    authorizer: gce
    match: {project: acme, serviceAccount: nodes@acme.iam.gserviceaccount.com}
