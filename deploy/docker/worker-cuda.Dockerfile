# From the repository's root, for the reference worker:
#   docker build -f deploy/docker/worker-cuda.Dockerfile -t REGISTRY/gradcoord-worker:cuda .
# With --target torch, the image also has PyTorch and the Python package.

FROM nvidia/cuda:12.8.1-devel-ubuntu24.04 AS build
WORKDIR /src
COPY . .
RUN deploy/docker/stage /out gradcoord gradcoord-worker

FROM build AS wheel
RUN scripts/wheel --local

# This base has cuBLAS, which the worker loads for --device cuda.
FROM nvidia/cuda:12.8.1-runtime-ubuntu24.04 AS worker
COPY --from=build /out/packages.txt /tmp/
RUN apt-get update && xargs apt-get install -y --no-install-recommends </tmp/packages.txt \
    && rm -rf /var/lib/apt/lists/* /tmp/packages.txt
COPY --from=build /out/bin/ /usr/local/bin/
# PyTorch looks the user's name up.
RUN useradd --uid 65532 --home-dir /tmp --no-create-home worker
USER 65532:65532
ENTRYPOINT []
CMD ["gradcoord-worker", "--help"]

FROM worker AS torch
USER root
RUN apt-get update && apt-get install -y --no-install-recommends python3-venv \
    && rm -rf /var/lib/apt/lists/*
COPY --from=wheel /src/dist/ /opt/wheels/
RUN python3 -m venv /opt/venv \
    && /opt/venv/bin/pip install --no-cache-dir "$(echo /opt/wheels/*.whl)[torch]"
ENV PATH=/opt/venv/bin:$PATH
USER 65532:65532
CMD ["torchrun", "--help"]

FROM worker
