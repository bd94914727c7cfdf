apiVersion: v2
name: node-authorizer
description: Lets a freshly booted machine join the cluster with no shared secret
type: application
version: 0.2.0
appVersion: 0.2.0
# For ValidatingAdmissionPolicy.
kubeVersion: ">=1.30.0-0"
