{{- $name := .Release.Name }}
{{- if .Values.monitoring.prometheusOperator }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {name: {{ $name }}}
spec:
  selector: {matchLabels: {app: {{ $name }}}}
  podMetricsEndpoints:
    - port: admin
      authorization: {credentials: {{ include "kvatlas.tokenKey" . }}}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {name: {{ $name }}}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.grafanaDashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  labels: {grafana_dashboard: "1"}
data:
  kvatlas.json: |
    {{- .Files.Get "files/grafana.json" | nindent 4 }}
{{- end }}
