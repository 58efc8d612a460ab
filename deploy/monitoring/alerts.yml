# Each rule's threshold is its last number. Set those for latency to suit your models.
groups:
  - name: inferry
    rules:
      - alert: InferryDown
        expr: up{job="inferry"} < 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} doesn't answer Prometheus."

      - alert: InferryModelNotReady
        expr: inferry_model_ready < 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} takes no requests on {{ $labels.instance }}."

      - alert: InferryModelLoadFailed
        # The last line is for a model that failed before Prometheus first saw it.
        expr: |
          (
            increase(inferry_model_load_failures_total[15m])
              and inferry_model_load_failures_total offset 15m
            or inferry_model_load_failures_total
          ) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} failed to load on {{ $labels.instance }}. The log says why."

      - alert: InferryErrors
        expr: |
          sum by (job, model, version) (rate(inferry_requests_total{status=~"5.."}[5m]))
            / sum by (job, model, version) (rate(inferry_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of the requests to version {{ $labels.version }} of
            {{ $labels.model }} fail.

      - alert: InferryQueueFull
        expr: |
          sum by (job, model) (rate(inferry_requests_total{status="429"}[5m]))
            / sum by (job, model) (rate(inferry_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} turns away {{ $value | humanizePercentage }} of its requests."

      - alert: InferrySlowRequests
        # A model that generates takes as long as its answer is, so it has rules for tokens instead.
        expr: |
          histogram_quantile(0.99, sum by (job, model, version, le) (
            rate(inferry_request_seconds_bucket{protocol!="spool"}[5m])
              unless on (job, model) inferry_generated_tokens_total
          )) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One request in 100 to {{ $labels.model }} takes over {{ $value | humanizeDuration }}."

      - alert: InferryLongQueue
        expr: |
          histogram_quantile(0.95, sum by (job, model, version, le) (
            rate(inferry_queue_seconds_bucket{protocol!="spool"}[5m])
          )) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One request in 20 waits over {{ $value | humanizeDuration }} for {{ $labels.model }}."

      - alert: InferrySlowFirstToken
        expr: |
          histogram_quantile(0.95, sum by (job, model, le) (
            rate(inferry_first_token_seconds_bucket[5m])
          )) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One stream in 20 of {{ $labels.model }} starts after {{ $value | humanizeDuration }}."

      - alert: InferrySlowTokens
        expr: |
          histogram_quantile(0.95, sum by (job, model, le) (
            rate(inferry_time_per_output_token_seconds_bucket{protocol!="spool"}[5m])
          )) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One answer in 20 of {{ $labels.model }} takes {{ $value | humanizeDuration }} a token."

      - alert: InferryWorkerRestarts
        expr: increase(inferry_worker_restarts_total[15m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "The workers of {{ $labels.model }} keep dying or hanging on {{ $labels.instance }}."

      - alert: InferrySpansLost
        expr: 1 - rate(inferry_spans_exported_total[10m]) / rate(inferry_spans_started_total[10m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the spans of {{ $labels.instance }} reach no collector."
