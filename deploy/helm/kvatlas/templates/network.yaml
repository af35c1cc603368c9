{{- $name := .Release.Name }}
{{- $policy := .Values.networkPolicy }}
{{- $isPicker := eq .Values.mode "picker" }}
{{- $workers := include "kvatlas.workerLabels" . }}
{{- if $policy.enabled -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: {{ $name }}}
spec:
  podSelector: {matchLabels: {app: {{ $name }}}}
  policyTypes: [Ingress]
  ingress:
    {{- if $isPicker }}
    {{- if not $policy.proxies }}
    {{- fail "networkPolicy.proxies must name the Gateway's Pods, since the picker returns salts to whoever reaches it" }}
    {{- end }}
    - {ports: [{port: {{ int .Values.ports.picker }}}], from: {{ toJson $policy.proxies }}}
    {{- else }}
    - {ports: [{port: {{ int .Values.ports.http }}}], from: {{ toJson $policy.clients }}}
    {{- end }}
    {{- with $policy.monitoring }}
    - {ports: [{port: {{ int $.Values.ports.admin }}}], from: {{ toJson . }}}
    {{- end }}
{{- if $policy.protectWorkers }}
---
# Event sockets carry prompts and salts in clear text, and workers accept any salt. Workers reach
# each other for transfers.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: {{ $name }}-private}
spec:
  podSelector: {matchLabels: {{ $workers }}}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {matchLabels: {app: {{ $name }}}}
        - podSelector: {matchLabels: {{ $workers }}}
    {{- with concat $policy.monitoring (ternary $policy.proxies list $isPicker) }}
    - from: {{ toJson . }}
      ports:
        {{- range $.Values.workers.ports }}
        - port: {{ int . }}
        {{- end }}
    {{- end }}
{{- end }}
{{- if .Values.valkey.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: {{ $name }}-valkey}
spec:
  podSelector: {matchLabels: {app: {{ $name }}-valkey}}
  policyTypes: [Ingress]
  ingress: [{from: [{podSelector: {matchLabels: {app: {{ $name }}}}}]}]
{{- end }}
{{- end }}
