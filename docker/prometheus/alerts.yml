# The standby and unknown zones alert nobody. The latency limits suit a CPU: lower them for a GPU.
groups:
  - name: specrouter
    rules:
      - alert: SpecRouterDown
        expr: up{job="specrouter"} == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "The server does not answer."}
      - alert: SpecRouterReplicaDown
        expr: specrouter:replicas_down > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "A replica has not come back."}
      - alert: SpecRouterRed
        expr: specrouter:slo_zone{zone="red"} == 1
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "Speculation does not pay."}
      - alert: SpecRouterGuardTripped # The guard leaves the red zone before that alert can fire.
        expr: specrouter:guard_tripped == 1
        for: 0m
        labels: {severity: warning}
        annotations: {summary: "The guard has turned speculation off, until the share is raised."}
      - alert: SpecRouterYellow
        expr: specrouter:slo_zone{zone="yellow"} == 1
        for: 25m
        labels: {severity: warning}
        annotations: {summary: "Speculation pays less than it should."}
      - alert: SpecRouterDrift
        expr: specrouter:drifting_pairs > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "A pair's acceptance has fallen from its profile's."}
      - alert: SpecRouterAuditDiffers
        expr: increase(specrouter:audit_differences_total[1h]) > 0
        for: 0m
        labels: {severity: critical}
        annotations: {summary: "An audited answer differed from the target's own."}
      - alert: SpecRouterRefusing
        expr: sum(rate(specrouter:http_responses_total{status="429"}[5m])) / sum(rate(specrouter:http_responses_total[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "More than 5% of requests find the queue full."}
      - alert: SpecRouterSlowFirstToken
        expr: histogram_quantile(0.95, sum by (le) (rate(specrouter:time_to_first_token_seconds_bucket[5m]))) > 20
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "One request in twenty waits over 20 s for its first token."}
      - alert: SpecRouterSlowStream
        expr: histogram_quantile(0.95, sum by (le) (rate(specrouter:inter_token_latency_seconds_bucket[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "One piece in twenty of a stream takes over 1 s."}
