# For promtool. All is well for ten minutes, in standby, and then everything goes wrong.
rule_files: [../../docker/prometheus/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="specrouter"}', values: 1x10 0x30}
      - {series: 'specrouter:replicas_down', values: 0x10 1x30}
      - {series: 'specrouter:slo_zone{zone="red"}', values: 0x10 1x30}
      - {series: 'specrouter:slo_zone{zone="yellow"}', values: 0x10 1x30}
      - {series: 'specrouter:guard_tripped', values: 0x10 1x30}
      - {series: 'specrouter:drifting_pairs', values: 0x10 2x30}
      - {series: 'specrouter:audit_differences_total', values: 0x10 1x30}
      - {series: 'specrouter:slo_zone{zone="standby"}', values: 1x10 0x30}
      - {series: 'specrouter:http_responses_total{status="200"}', values: 0+10x40}
      - {series: 'specrouter:http_responses_total{status="429"}', values: 0x10 1+1x29}
      - {series: 'specrouter:time_to_first_token_seconds_bucket{le="10.0"}', values: 0+10x10 100x29}
      - {series: 'specrouter:time_to_first_token_seconds_bucket{le="40.0"}', values: 0+10x40}
      - {series: 'specrouter:time_to_first_token_seconds_bucket{le="+Inf"}', values: 0+10x40}
      - {series: 'specrouter:inter_token_latency_seconds_bucket{le="0.6"}', values: 0+10x10 100x29}
      - {series: 'specrouter:inter_token_latency_seconds_bucket{le="2.5"}', values: 0+10x40}
      - {series: 'specrouter:inter_token_latency_seconds_bucket{le="+Inf"}', values: 0+10x40}
    promql_expr_test:
      - {expr: count(ALERTS), eval_time: 10m, exp_samples: []}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="SpecRouterDown"}', value: 1}
          - {labels: '{alertname="SpecRouterReplicaDown"}', value: 1}
          - {labels: '{alertname="SpecRouterRed"}', value: 1}
          - {labels: '{alertname="SpecRouterGuardTripped"}', value: 1}
          - {labels: '{alertname="SpecRouterYellow"}', value: 1}
          - {labels: '{alertname="SpecRouterDrift"}', value: 1}
          - {labels: '{alertname="SpecRouterAuditDiffers"}', value: 1}
          - {labels: '{alertname="SpecRouterRefusing"}', value: 1}
          - {labels: '{alertname="SpecRouterSlowFirstToken"}', value: 1}
          - {labels: '{alertname="SpecRouterSlowStream"}', value: 1}
