---
# Source: kvatlas/templates/workers.yaml
apiVersion: apps/v1
kind: Deployment
metadata: {name: kvatlas-workers}
spec:
  replicas: 2
  selector: {matchLabels: {"app":"kvatlas-worker"}}
  template:
    metadata: {labels: {"app":"kvatlas-worker"}}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 120
      initContainers:
        # The relay is a sidecar that starts before the engine, so that its journal has the first event.
        - name: relay
          image: "kvatlas:0.1.0"
          restartPolicy: Always
          args: [relay, "--source=http://127.0.0.1:8000", --host=0.0.0.0, --port=8091]
          env:
            - name: KVATLAS_TOKEN
              valueFrom: {secretKeyRef: {"key":"token","name":"kvatlas"}}
          startupProbe: {httpGet: {path: /health, port: 8091}, periodSeconds: 1, failureThreshold: 60}
          resources: {requests: {cpu: 250m, memory: 256Mi}}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
      containers:
        - name: vllm
          image: "vllm/vllm-openai:v0.33.0"
          command: [vllm, serve]
          args:
            - "HuggingFaceTB/SmolLM2-135M-Instruct"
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

