{{- if .Values.exampleWorkers.enabled -}}
apiVersion: apps/v1
kind: Deployment
metadata: {name: {{ .Release.Name }}-workers}
spec:
  replicas: {{ int .Values.exampleWorkers.replicas }}
  selector: {matchLabels: {{ include "kvatlas.workerLabels" . }}}
  template:
    metadata: {labels: {{ include "kvatlas.workerLabels" . }}}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 120
      initContainers:
        # The relay is a sidecar that starts before the engine, so that its journal has the first event.
        - name: relay
          image: {{ include "kvatlas.image" . | quote }}
          restartPolicy: Always
          args: [relay, "--source=http://127.0.0.1:8000", --host=0.0.0.0, --port=8091]
          env:
            - name: KVATLAS_TOKEN
              valueFrom: {secretKeyRef: {{ include "kvatlas.tokenKey" . }}}
          startupProbe: {httpGet: {path: /health, port: 8091}, periodSeconds: 1, failureThreshold: 60}
          resources: {requests: {cpu: 250m, memory: 256Mi}}
          securityContext:
            {{- include "kvatlas.securityContext" . | nindent 12 }}
      containers:
        - name: vllm
          image: {{ .Values.exampleWorkers.image | quote }}
          command: [vllm, serve]
          args:
            - {{ .Values.exampleWorkers.model | quote }}
            - --port=8000
            - --enable-prompt-tokens-details
            - --enable-scale-out
            - --kv-events-config
            - >-
              {"enable_kv_cache_events": true, "publisher": "zmq",
              "endpoint": "tcp://*:5557", "replay_endpoint": "tcp://*:5558"}
          readinessProbe: {httpGet: {path: /health, port: 8000}, timeoutSeconds: 5}
          # The gateway cordons a stopping Pod. The engine then has this long to finish its requests.
          lifecycle: {preStop: {exec: {command: [sleep, "90"]}}}
          resources: {limits: {nvidia.com/gpu: "1"}}
          volumeMounts: [{name: shm, mountPath: /dev/shm}]
      volumes: [{name: shm, emptyDir: {medium: Memory}}]
{{- end }}
