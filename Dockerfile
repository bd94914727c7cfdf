# The SDK's compilation needs 9 GiB. `--build-context programs=DIR` takes programs that are built already.
ARG BUILD_IMAGE=docker.io/library/rust:1.95-bookworm
ARG BASE_IMAGE=scratch

# This layer holds the dependencies, and does not change with the source.
FROM ${BUILD_IMAGE} AS dependencies
# `no-aws` leaves out the AWS SDK and builds soonest. `published` takes longest, and gives the smallest programs.
ARG BUILD=aws
ENV BUILD=${BUILD}
WORKDIR /src
COPY Cargo.toml Cargo.lock ./
COPY .cargo .cargo
COPY .ci/release .ci/
RUN mkdir -p src/bin && touch src/lib.rs \
    && echo 'fn main() {}' | tee src/bin/node-authorizer.rs >src/bin/node-join.rs \
    && .ci/release build "$BUILD" /out

FROM dependencies AS build
COPY src src
# The programs hold copies of the units, the chart, the modules and the webhook's files.
COPY charts charts
COPY deploy deploy
COPY docs/examples docs/examples
# Cargo goes by times, and the copied files can be older than the stand-ins' build.
RUN touch src/lib.rs src/bin/*.rs && .ci/release build "$BUILD" /out
# Clients for other architectures, if there are any, for the server to hand out. COPY needs one file that exists.
COPY Cargo.lock node-join-linux-* /out/

FROM scratch AS programs
COPY --from=build /out/ /

# The user is root, as the kops manifests expect. The chart sets another.
FROM ${BASE_IMAGE}
COPY --from=programs /ca-certificates.crt /etc/ssl/certs/
COPY --from=programs /node-authorizer /node-join* /usr/local/bin/
ENV PATH=/usr/local/bin
# A heap for each thread takes a few MiB more in a storm.
ENV MALLOC_ARENA_MAX=1
LABEL org.opencontainers.image.title=node-authorizer org.opencontainers.image.licenses=Apache-2.0
EXPOSE 10443
ENTRYPOINT ["/usr/local/bin/node-authorizer"]
