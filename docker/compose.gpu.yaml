# docker compose -f compose.yaml -f compose.gpu.yaml up
services:
  server:
    image: specrouter-cuda
    build:
      target: cuda
      args:
        TORCH_INDEX: ""
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
