# Set SPECROUTER_API_KEY, SPECROUTER_ADMIN_KEY and GRAFANA_PASSWORD, here in .env or in the shell.
name: specrouter

services:
  server:
    build:
      context: ..
      dockerfile: docker/Dockerfile
      target: cpu
      args:
        TORCH_INDEX: ${TORCH_INDEX:-}
    environment:
      SPECROUTER_API_KEY: ${SPECROUTER_API_KEY:?set a key for clients}
      SPECROUTER_ADMIN_KEY: ${SPECROUTER_ADMIN_KEY:?set a key for the admin routes}
      SPECROUTER_LOG_FORMAT: ${SPECROUTER_LOG_FORMAT:-json}
      # Each of these is passed on if it is set.
      SPECROUTER_POOL:
      SPECROUTER_TARGET:
      SPECROUTER_DRAFT:
      SPECROUTER_QUANTIZATION:
      SPECROUTER_MODELS_DIR:
      SPECROUTER_MAX_LOADED:
      SPECROUTER_KEEP_ALIVE:
      SPECROUTER_THREADS:
      SPECROUTER_BACKEND:
      SPECROUTER_INSTRUCTION_SET:
      SPECROUTER_HUB_KERNELS:
      SPECROUTER_SERVED_MODEL_NAME:
      SPECROUTER_MAX_MODEL_LEN:
      SPECROUTER_KV_MEMORY:
      SPECROUTER_KV_DTYPE:
      SPECROUTER_DISK_CACHE:
      SPECROUTER_MAX_RUNNING:
      SPECROUTER_MAX_QUEUE:
      SPECROUTER_CHAT_TEMPLATE:
      SPECROUTER_ALLOW_ORIGIN:
      SPECROUTER_ALLOW_HOST:
      SPECROUTER_ROOT_PATH:
      SPECROUTER_GENERATION_CONFIG:
      SPECROUTER_OVERRIDE_GENERATION_CONFIG:
      SPECROUTER_REQUEST_TIMEOUT:
      SPECROUTER_DRAIN_TIMEOUT:
      SPECROUTER_STEP_TIMEOUT:
      SPECROUTER_PREFIX_CACHE:
      SPECROUTER_LENGTH_POLICY:
      SPECROUTER_PROFILE:
      SPECROUTER_REPLICAS:
      SPECROUTER_RAY_ADDRESS:
      SPECROUTER_LOG_STEPS:
      HF_TOKEN:
      HF_ENDPOINT:
      HF_HUB_OFFLINE:
    ports: ["127.0.0.1:${SPECROUTER_PORT:-8000}:8000"]
    # Your own models, pool files and templates. Name them by their paths within this folder.
    volumes: ["${MODELS_DIR:-./models}:/local:ro", "models:/models", "state:/state"]
    working_dir: /local
    restart: unless-stopped
    stop_grace_period: 60s # Longer than --drain-timeout and the 30 s that --disk-cache may take.

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    secrets: [api_key]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set a password for Grafana}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/specrouter.json
    ports: ["127.0.0.1:3000:3000"]
    volumes: ["./grafana:/etc/grafana/provisioning:ro", "grafana:/var/lib/grafana"]
    restart: unless-stopped

secrets:
  api_key:
    environment: SPECROUTER_API_KEY

volumes:
  models:
  state:
  prometheus:
  grafana:
