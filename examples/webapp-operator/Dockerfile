# From the repository's root:
#   docker build -f examples/webapp-operator/Dockerfile -t webapp-operator .
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo rustc --release --locked -p dynwatch-examples --bin webapp-operator -- -C target-feature=+crt-static -C strip=symbols

FROM scratch
COPY --from=build /src/target/release/webapp-operator /
USER 65532:65532
ENTRYPOINT ["/webapp-operator"]
