# Unit tests for `promtool test rules`. Each alert must fire for the job "bad", and not for "good".
rule_files: [../../deploy/helm/kvatlas/files/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'kvatlas_canaries{job="bad",worker="w",verdict="leak"}', values: 1x40}
      - {series: 'kvatlas_canaries{job="good",worker="w",verdict="isolated"}', values: 1x40}
    alert_rule_test:
      - alertname: KvatlasCacheLeak
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, job: bad, worker: w}
            exp_annotations:
              summary: w shares cache between tenants on some route.
  - interval: 1m
    input_series:
      - {series: 'kvatlas_integrity_checks{job="bad",worker="w",verdict="corrupt"}', values: 1x40}
      - {series: 'kvatlas_integrity_checks{job="good",worker="w",verdict="sound"}', values: 1x40}
    alert_rule_test:
      - alertname: KvatlasCacheCorruption
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, job: bad, worker: w}
            exp_annotations:
              summary: w changes its answers on cache hits.
  - interval: 1m
    input_series:
      - {series: 'kvatlas_refusals_total{job="bad",code="no_worker"}', values: 0+5x40}
      - {series: 'kvatlas_refusals_total{job="good",code="no_worker"}', values: 7x40}
    alert_rule_test:
      - alertname: KvatlasNoWorker
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, job: bad}
            exp_annotations:
              summary: Requests are refused because no worker for their model is up.
  - interval: 1m
    input_series:
      - {series: 'kvatlas_worker_up{job="bad",worker="w"}', values: 0x40}
      - {series: 'kvatlas_worker_up{job="good",worker="w"}', values: 1x27 0x12}
    alert_rule_test:
      - alertname: KvatlasWorkerDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, job: bad, worker: w}
            exp_annotations:
              summary: w is down or has stalled.
  - interval: 1m
    input_series:
      - {series: 'kvatlas_requests_total{job="bad",status="500"}', values: 0+10x40}
      - {series: 'kvatlas_requests_total{job="bad",status="200"}', values: 0+90x40}
      - {series: 'kvatlas_requests_total{job="good",status="500"}', values: 0+1x40}
      - {series: 'kvatlas_requests_total{job="good",status="400"}', values: 0+99x40}
    alert_rule_test:
      - alertname: KvatlasWorkerErrors
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, job: bad}
            exp_annotations:
              summary: Over 5% of the workers' answers are errors.
  - interval: 1m
    input_series:
      - {series: 'kvatlas_refusals_total{job="bad",code="queue_timeout"}', values: 0+1x40}
      - {series: 'kvatlas_refusals_total{job="good",code="rate_limit_exceeded"}', values: 0+100x40}
    alert_rule_test:
      - alertname: KvatlasOverloaded
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, job: bad}
            exp_annotations:
              summary: Requests keep timing out in the gateway's queue.
  - interval: 1m
    input_series:
      - {series: 'kvatlas_predictions_total{job="bad",outcome="over"}', values: 0+20x40}
      - {series: 'kvatlas_predictions_total{job="bad",outcome="exact"}', values: 0+80x40}
      - {series: 'kvatlas_predictions_total{job="good",outcome="over"}', values: 0+5x40}
      - {series: 'kvatlas_predictions_total{job="good",outcome="under"}', values: 0+95x40}
    alert_rule_test:
      - alertname: KvatlasPredictionsTooHigh
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, job: bad}
            exp_annotations:
              summary: Over 10% of the requests hit less than was predicted.
  - interval: 1m
    input_series:
      - {series: 'kvatlas_tenant_file_ok{job="bad"}', values: 0x40}
      - {series: 'kvatlas_tenant_file_ok{job="good"}', values: 1x40}
    alert_rule_test:
      - alertname: KvatlasTenantFileRefused
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, job: bad}
            exp_annotations:
              summary: The last edit of the tenant file is not in use.
  - interval: 1m
    input_series:
      - {series: 'kvatlas_shared_state_up{job="bad"}', values: 0x40}
      - {series: 'kvatlas_shared_state_up{job="good"}', values: 1x40}
    alert_rule_test:
      - alertname: KvatlasSharedStateDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, job: bad}
            exp_annotations:
              summary: A replica cannot reach Valkey, so it counts quotas by itself.
