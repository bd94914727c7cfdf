name: release
on:
  push:
    tags: ["v*"]
permissions: {contents: read}

jobs:
  check:
    runs-on: ubuntu-24.04
    steps:
    - uses: actions/checkout@v4
      with: {persist-credentials: false}
    - run: .ci/release check "$GITHUB_REF_NAME"

  test:
    needs: check
    uses: ./.github/workflows/test.yaml

  programs:
    needs: test
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    # The Dockerfile builds in the same image.
    container: rust:1.95-bookworm
    steps:
    - uses: actions/checkout@v4
      with: {persist-credentials: false}
    - run: .ci/release programs
    - uses: actions/upload-artifact@v4
      with: {name: "${{ matrix.runner }}", path: dist}

  image:
    needs: programs
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    permissions: {contents: read, packages: write}
    steps:
    - uses: actions/checkout@v4
      with: {persist-credentials: false}
    - uses: actions/download-artifact@v4
      with: {path: dist, merge-multiple: true}
    - run: .ci/release image
    - run: .ci/release push "ghcr.io/${GITHUB_REPOSITORY,,}"
      env:
        GH_TOKEN: ${{ github.token }}

  publish:
    needs: image
    runs-on: ubuntu-24.04
    permissions: {contents: write, packages: write}
    steps:
    - uses: actions/checkout@v4
      with: {persist-credentials: false}
    - uses: actions/download-artifact@v4
      with: {path: dist, merge-multiple: true}
    - run: .ci/release package "ghcr.io/${GITHUB_REPOSITORY,,}"
    - run: .ci/release publish "ghcr.io/${GITHUB_REPOSITORY,,}"
      env:
        GH_TOKEN: ${{ github.token }}
