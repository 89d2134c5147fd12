apiVersion: 1
providers:
  - name: SpecRouter
    type: file
    options:
      path: /etc/grafana/provisioning/dashboards
