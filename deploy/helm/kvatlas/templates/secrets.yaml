{{- /* An upgrade keeps what the first installation has made. */}}
{{- if not .Values.tokenSecret }}
{{- $existing := lookup "v1" "Secret" .Release.Namespace .Release.Name }}
---
apiVersion: v1
kind: Secret
metadata: {name: {{ .Release.Name }}}
data:
  token: {{ dig "data" "token" (randAlphaNum 48 | b64enc) $existing }}
{{- end }}
{{- if and (eq .Values.mode "picker") (not .Values.tlsSecret) }}
{{- $name := include "kvatlas.tlsSecret" . }}
{{- $existing := lookup "v1" "Secret" .Release.Namespace $name }}
{{- $new := genSelfSignedCert .Release.Name nil (list .Release.Name) 3650 }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata: {name: {{ $name }}}
data:
  tls.crt: {{ dig "data" "tls.crt" (b64enc $new.Cert) $existing }}
  tls.key: {{ dig "data" "tls.key" (b64enc $new.Key) $existing }}
{{- end }}
