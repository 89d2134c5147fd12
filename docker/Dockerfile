# From the repository's root: docker build -f docker/Dockerfile --target cpu .   (or --target cuda)
FROM python:3.12-slim AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++
RUN python -m venv /opt/specrouter
ENV PATH=/opt/specrouter/bin:$PATH
# pip's usual torch brings CUDA with it. Name PyTorch's index of CPU builds to leave that out.
ARG TORCH_INDEX=
RUN pip install --no-cache-dir ${TORCH_INDEX:+--index-url $TORCH_INDEX} torch==2.13.0
COPY . /src
RUN pip install --no-cache-dir "/src[embeddings,ray,torchao]"

FROM python:3.12-slim AS base
RUN useradd --create-home --uid 1000 specrouter && install -d -o specrouter /models /state
COPY --from=build /opt/specrouter /opt/specrouter
ENV PATH=/opt/specrouter/bin:$PATH
# The working folder may hold downloaded models. No Python file in it is ever imported.
ENV PYTHONSAFEPATH=1
ENV HF_HOME=/models
ENV SPECROUTER_STATE_DIR=/state
ENV SPECROUTER_HOST=0.0.0.0
ENV SPECROUTER_PORT=8000
ENV SPECROUTER_LOG_FORMAT=json
EXPOSE 8000
# The first start downloads the models.
HEALTHCHECK --interval=15s --timeout=5s --start-period=30m CMD ["python", "-c", "import os, http.client as h; c = h.HTTPConnection('127.0.0.1', int(os.environ['SPECROUTER_PORT'])); c.request('GET', '/health'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["specrouter", "serve"]

FROM base AS cuda
# Triton compiles a small launcher at run time, with gcc and this image's Python.h.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
RUN python -c "import sys; from specrouter.backends.cards import missing_for_triton; sys.exit(missing_for_triton())"
ENV TRITON_CACHE_DIR=/state/triton
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER specrouter

FROM base AS cpu
USER specrouter
