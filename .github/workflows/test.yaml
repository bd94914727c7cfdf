name: test
on:
  push:
    branches: ["**"]
  pull_request:
  workflow_call:
permissions: {contents: read}

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    container:
      image: rust:1.95-bookworm
      # The tests make network and mount namespaces.
      options: --privileged
    env:
      XDG_CACHE_HOME: /opt/cache
      # The first three need other people's data, which the repository does not hold. The kubelet tier has been run on
      # cgroup v1 only, and these runners have v2.
      SKIP_TIERS: aws_signed recorded upstream_crds kubelet
    steps:
    - uses: actions/checkout@v4
      with: {persist-credentials: false}
    - name: Prepare git and Python
      run: |
        git config --global --add safe.directory "$GITHUB_WORKSPACE"
        apt-get update -qq && apt-get install --yes -qq python3-venv
    - uses: mamba-org/setup-micromamba@v2
      with: {init-shell: none}
    - uses: actions/cache@v4
      with:
        path: /opt/cache/node-authorizer
        key: test-${{ hashFiles('Cargo.lock', '.ci/run', 'tests/run') }}
        restore-keys: test-
    - run: .ci/run
