# From the repository root: docker build -f deploy/Dockerfile -t lockusher:0.2.0 .
# BUILD_IMAGE needs Rust 1.100, a C compiler and CA certificates. Its C libraries are copied into the image.
ARG BUILD_IMAGE=rust:1.100-bookworm
FROM ${BUILD_IMAGE} AS build
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/src/target \
    CARGO_PROFILE_RELEASE_STRIP=true cargo build --release --locked --bin lockusher \
    && deploy/stage-root target/release/lockusher /image

FROM scratch
COPY --from=build /image /
USER 65532:65532
ENTRYPOINT ["/usr/bin/lockusher"]
CMD ["serve"]
