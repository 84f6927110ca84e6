# From the repository's root:
#   docker build -f examples/webapp-operator/Dockerfile -t webapp-operator .
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --release --locked -p dynwatch-examples --bin webapp-operator

FROM debian:bookworm-slim
COPY --from=build /src/target/release/webapp-operator /usr/local/bin/
USER 65532:65532
ENTRYPOINT ["webapp-operator"]
