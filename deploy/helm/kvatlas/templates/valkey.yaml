{{- if .Values.valkey.enabled -}}
# Valkey keeps nothing for longer than a quota lasts, so it needs no volume.
apiVersion: apps/v1
kind: Deployment
metadata: {name: {{ .Release.Name }}-valkey}
spec:
  strategy: {type: Recreate}
  selector: {matchLabels: {app: {{ .Release.Name }}-valkey}}
  template:
    metadata: {labels: {app: {{ .Release.Name }}-valkey}}
    spec:
      automountServiceAccountToken: false
      containers:
        - name: valkey
          image: {{ .Values.valkey.image | quote }}
          args: [valkey-server, --save, ""]
          resources: {requests: {cpu: 100m, memory: 128Mi}}
---
apiVersion: v1
kind: Service
metadata: {name: {{ .Release.Name }}-valkey}
spec:
  selector: {app: {{ .Release.Name }}-valkey}
  ports: [{name: valkey, port: 6379}]
{{- end }}
