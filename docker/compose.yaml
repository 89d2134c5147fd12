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
      SPECROUTER_POOL: ${SPECROUTER_POOL:-smollm2}
      SPECROUTER_API_KEY: ${SPECROUTER_API_KEY:?set a key for clients}
      SPECROUTER_ADMIN_KEY: ${SPECROUTER_ADMIN_KEY:?set a key for the admin routes}
      HF_TOKEN: ${HF_TOKEN:-}
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["models:/models", "state:/state"]
    restart: unless-stopped
    stop_grace_period: 35s # Longer than --drain-timeout.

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
