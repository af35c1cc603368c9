{{- define "kvatlas.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "kvatlas.workerLabels" -}}
{{ .Values.workers.labels | default (dict "app" (printf "%s-worker" .Release.Name)) | toJson }}
{{- end }}

{{/* The InferencePool that the gateway follows, or nothing if it selects Pods by their labels. */}}
{{- define "kvatlas.pool" -}}
{{ .Values.workers.inferencePool | default (ternary .Release.Name "" (eq .Values.mode "picker")) }}
{{- end }}

{{- define "kvatlas.tlsSecret" -}}
{{ .Values.tlsSecret | default (ternary (printf "%s-picker" .Release.Name) "" (eq .Values.mode "picker")) }}
{{- end }}

{{- define "kvatlas.tokenKey" -}}
{{ dict "name" (.Values.tokenSecret | default .Release.Name) "key" "token" | toJson }}
{{- end }}

{{- define "kvatlas.securityContext" -}}
runAsNonRoot: true
runAsUser: 65532
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* What the gateway needs with its index full, and what it may need at its own limits, in MiB. */}}
{{- define "kvatlas.usualMiB" -}}
{{ add 256 (mul 512 .Values.processes) (mul 5 .Values.memory.cachedMillionTokens) }}
{{- end }}
{{- define "kvatlas.mostMiB" -}}
{{- $body := int .Values.memory.maxBodyMiB }}
{{- $bodiesInFlight := max (mul 32 $body) 1024 }}
{{- $arriving := mul .Values.processes (max (mul 16 $body) 256) }}
{{- $prompts := mul 10 .Values.memory.inFlightMillionTokens }}
{{- add (include "kvatlas.usualMiB" .) (mul 3 $bodiesInFlight) $arriving $prompts }}
{{- end }}

{{/* The options of `kvatlas serve`, as YAML. */}}
{{- define "kvatlas.options" -}}
{{- $values := .Values -}}
admin-host: {{ $values.bindAddress | quote }}
admin-port: {{ int $values.ports.admin }}
processes: {{ int $values.processes }}
queue-seconds: {{ $values.queueSeconds }}
drain-seconds: {{ int $values.drainSeconds }}
max-body-bytes: {{ mul $values.memory.maxBodyMiB 1048576 | quote }}
request-log: "-"
{{- if eq $values.mode "proxy" }}
host: {{ $values.bindAddress | quote }}
port: {{ int $values.ports.http }}
{{- if $values.tlsSecret }}
tls-cert: /etc/kvatlas-tls/tls.crt
tls-key: /etc/kvatlas-tls/tls.key
{{- end }}
{{- else }}
host: 127.0.0.1
port: {{ int $values.ports.loopback }}
picker-port: {{ int $values.ports.picker }}
{{- end }}
{{- if eq $values.mode "picker" }}
picker-host: {{ $values.bindAddress | quote }}
picker-tls-cert: /etc/kvatlas-tls/tls.crt
picker-tls-key: /etc/kvatlas-tls/tls.key
picker-fallbacks: {{ int $values.picker.fallbacks }}
{{- /* A Gateway cannot send a token, so the network policy protects the picker. */}}
insecure-picker: {{ $values.networkPolicy.enabled }}
{{- end }}
{{- with include "kvatlas.pool" . }}
inference-pool: {{ quote . }}
{{- else }}
{{- $labels := list }}
{{- range $name, $value := include "kvatlas.workerLabels" . | fromJson }}
{{- $labels = append $labels (printf "%s=%s" $name (toString $value)) }}
{{- end }}
pod-selector: {{ join "," $labels | quote }}
pod-port: {{ toJson $values.workers.ports }}
{{- end }}
{{- with $values.workers.options | default (ternary "recover=http://{ip}:8091" "" $values.exampleWorkers.enabled) }}
pod-options: {{ quote . }}
{{- end }}
{{- with $values.sharedState | default (ternary (printf "valkey://%s-valkey:6379" .Release.Name) "" $values.valkey.enabled) }}
shared-state: {{ quote . }}
{{- end }}
{{- if $values.tenantsSecret }}
tenants: /etc/kvatlas-tenants/tenants.json
{{- end }}
{{- end }}

{{/* The files of the gateway's ConfigMap. A JSON value is also a TOML value. */}}
{{- define "kvatlas.files" -}}
kvatlas.toml: |
  [serve]
  {{- range $name, $value := mergeOverwrite (include "kvatlas.options" . | fromYaml) .Values.options }}
  {{ $name }} = {{ toJson $value }}
  {{- end }}
{{- if eq .Values.mode "sidecar" }}
envoy.yaml: |
  {{- $envoy := .Files.Get "files/envoy.yaml" | fromYaml }}
  {{- $listener := first $envoy.static_resources.listeners }}
  {{- $_ := set $listener.address "socket_address" (dict "address" .Values.bindAddress "port_value" (int .Values.ports.http)) }}
  {{- $filter := first (first (first $listener.filter_chains).filters).typed_config.http_filters }}
  {{- $_ = set $filter.typed_config.processing_mode "response_body_mode" (ternary "FULL_DUPLEX_STREAMED" "NONE" .Values.envoy.responseBodies) }}
  {{- $picker := first (first (last $envoy.static_resources.clusters).load_assignment.endpoints).lb_endpoints }}
  {{- $_ = set $picker.endpoint.address.socket_address "port_value" (int .Values.ports.picker) }}
  {{- toYaml $envoy | nindent 2 }}
{{- end }}
{{- end }}
