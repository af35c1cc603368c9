{{- if and (eq .Values.mode "picker") (not .Values.workers.inferencePool) -}}
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata: {name: {{ .Release.Name }}}
spec:
  selector: {matchLabels: {{ include "kvatlas.workerLabels" . }}}
  targetPorts:
    {{- range .Values.workers.ports }}
    - number: {{ int . }}
    {{- end }}
  endpointPickerRef:
    name: {{ .Release.Name }}
    port: {number: {{ int .Values.ports.picker }}}
    failureMode: FailClose
{{- end }}
