# Prometheus alert rules for the gateway. docs/monitoring.md says what to do about each.
groups:
  - name: kvatlas
    rules:
      - alert: KvatlasCacheLeak
        expr: max by (job, worker) (kvatlas_canaries{verdict="leak"}) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.worker }} shares cache between tenants on some route."
      - alert: KvatlasCacheCorruption
        expr: max by (job, worker) (kvatlas_integrity_checks{verdict="corrupt"}) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.worker }} changes its answers on cache hits."
      - alert: KvatlasNoWorker
        expr: sum by (job) (rate(kvatlas_refusals_total{code="no_worker"}[2m])) > 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: Requests are refused because no worker for their model is up.
      - alert: KvatlasWorkerDown
        expr: min by (job, worker) (kvatlas_worker_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} is down or has stalled."
      - alert: KvatlasWorkerErrors
        expr: >-
          sum by (job) (rate(kvatlas_requests_total{status=~"5.."}[5m]))
          / sum by (job) (rate(kvatlas_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of the workers' answers are errors.
      - alert: KvatlasOverloaded
        expr: sum by (job) (rate(kvatlas_refusals_total{code="queue_timeout"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests keep timing out in the gateway's queue.
      - alert: KvatlasPredictionsTooHigh
        expr: >-
          sum by (job) (rate(kvatlas_predictions_total{outcome="over"}[10m]))
          / sum by (job) (rate(kvatlas_predictions_total[10m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over 10% of the requests hit less than was predicted.
      - alert: KvatlasTenantFileRefused
        expr: min by (job) (kvatlas_tenant_file_ok) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The last edit of the tenant file is not in use.
      - alert: KvatlasSharedStateDown
        expr: min by (job) (kvatlas_shared_state_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A replica cannot reach Valkey, so it counts quotas by itself.
