name: release
on:
  push:
    tags: ["v*"]
permissions: {contents: read}

jobs:
  test:
    uses: ./.github/workflows/test.yaml

  programs:
    needs: test
    strategy:
      matrix:
        include:
        - {runner: ubuntu-24.04, arch: amd64, target: x86_64-unknown-linux-musl}
        - {runner: ubuntu-24.04-arm, arch: arm64, target: aarch64-unknown-linux-musl}
    runs-on: ${{ matrix.runner }}
    env:
      ARCH: ${{ matrix.arch }}
      TARGET: ${{ matrix.target }}
    steps:
    - uses: actions/checkout@v4
      with: {persist-credentials: false}
    - name: Check that the tag is the version
      run: |
        grep -Fx "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
        grep -Fx "appVersion: ${GITHUB_REF_NAME#v}" charts/node-authorizer/Chart.yaml
    # A static glibc loads the host's name-service modules, which can crash it. The image has none; a host does.
    - name: Build the programs for hosts, with musl
      run: |
        sudo apt-get update && sudo apt-get install --yes musl-tools
        rustup toolchain install 1.95 --profile minimal --target "$TARGET"
        cargo +1.95 build --locked --target "$TARGET" --release --bin node-authorizer
        CARGO_BUILD_TARGET=$TARGET cargo +1.95 small-client
        install -D "target/$TARGET/release/node-authorizer" "dist/node-authorizer-linux-$ARCH"
        install -D "target/$TARGET/small/node-join" "dist/node-join-linux-$ARCH"
        test "$(stat --format %s "dist/node-join-linux-$ARCH")" -le $((5 << 20))
        "dist/node-join-linux-$ARCH" --version
        "dist/node-authorizer-linux-$ARCH" demo
        install -D "target/$TARGET/release/node-authorizer" plugin/kubectl-node_authorizer
        cp LICENSE plugin/
        tar --create --gzip --file "dist/kubectl-node_authorizer-linux-$ARCH.tar.gz" --directory plugin .
    - uses: actions/upload-artifact@v4
      with: {name: "${{ matrix.arch }}", path: dist}

  image:
    needs: programs
    strategy:
      matrix:
        include:
        - {runner: ubuntu-24.04, arch: amd64}
        - {runner: ubuntu-24.04-arm, arch: arm64}
    runs-on: ${{ matrix.runner }}
    permissions: {contents: read, packages: write}
    env:
      ARCH: ${{ matrix.arch }}
    steps:
    - uses: actions/checkout@v4
      with: {persist-credentials: false}
    - uses: actions/download-artifact@v4
      with: {path: dist, merge-multiple: true}
    # Nodes need not have the control plane's architecture.
    - name: Give the image the client of every architecture
      run: cp dist/node-join-linux-* .
    - name: Build the image
      run: |
        docker build --tag image --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" .
        docker run --rm --network none image demo --dir /demo
    - name: Push the image
      env:
        TOKEN: ${{ github.token }}
      run: |
        image=ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}-$ARCH
        docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
        docker tag image "$image"
        docker push "$image"

  publish:
    needs: image
    runs-on: ubuntu-24.04
    permissions: {contents: write, packages: write}
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
    - uses: actions/checkout@v4
      with: {persist-credentials: false}
    - uses: actions/download-artifact@v4
      with: {path: dist, merge-multiple: true}
    - name: Publish the image, the chart and the programs
      run: |
        version=${GITHUB_REF_NAME#v} image=ghcr.io/${GITHUB_REPOSITORY,,}
        docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
        docker buildx imagetools create --tag "$image:$version" "$image:$version-amd64" "$image:$version-arm64"

        sed -i "s|^  repository: .*|  repository: $image|" charts/node-authorizer/values.yaml
        helm package charts/node-authorizer --version "$version" --destination dist
        helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
        helm push "dist/node-authorizer-$version.tgz" "oci://ghcr.io/${GITHUB_REPOSITORY_OWNER,,}/charts"

        tar --create --gzip --file dist/node-join-systemd.tar.gz --directory deploy/systemd .
        (cd dist && sha256sum -- * >../SHA256SUMS)
        gh release create "$GITHUB_REF_NAME" --generate-notes dist/* SHA256SUMS
