# From the repository's root:
#   docker build -f deploy/docker/coordinator.Dockerfile -t REGISTRY/gradcoord:0.1.0 .

FROM debian:12-slim AS build
WORKDIR /src
COPY . .
RUN deploy/docker/stage /out gradcoord

FROM debian:12-slim
COPY --from=build /out/packages.txt /tmp/
RUN apt-get update && xargs apt-get install -y --no-install-recommends </tmp/packages.txt \
    && rm -rf /var/lib/apt/lists/* /tmp/packages.txt
COPY --from=build /out/bin/ /usr/local/bin/
USER 65532:65532
EXPOSE 7411 7412
ENTRYPOINT ["gradcoord"]
CMD ["--help"]
