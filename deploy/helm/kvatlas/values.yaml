# proxy:   kvatlas carries the requests itself.
# sidecar: an Envoy in each Pod carries them, and kvatlas is its picker.
# picker:  kvatlas is the endpoint picker of an existing Gateway.
mode: proxy

image:
  repository: kvatlas
  # The default is the chart's appVersion.
  tag: ""
replicas: 2
processes: 1
queueSeconds: 60
drainSeconds: 100
# Further options of `kvatlas serve`, such as {policy: lmetric}.
options: {}
# Further environment variables, such as OTEL_EXPORTER_OTLP_ENDPOINT or KVATLAS_WORKER_KEY.
env: []

workers:
  # The name of an existing InferencePool. Without one, the Pods with these labels are the workers,
  # and in the picker mode the chart makes a pool of them. The default label is app: RELEASE-worker.
  inferencePool: ""
  labels: {}
  ports: [8000]
  # Options as for --worker, in which {ip}, {port} and {name} are those of each Pod.
  options: ""

# The name of a Secret with the key `token`. Without one, the chart makes a token and keeps it.
tokenSecret: ""
# The name of a Secret with the key `tenants.json`. Without one, no API key is needed.
tenantsSecret: ""
# The name of a TLS Secret. In the proxy mode it is for the public port. In the picker mode it is for
# the picker, which otherwise gets a self-signed certificate.
tlsSecret: ""

# Replicas share their quotas through Valkey. Give the URL of your own, or have the chart run one.
sharedState: ""
valkey:
  enabled: false
  image: valkey/valkey:8

# The memory limit is worked out from these, so that it covers what the gateway lets in.
memory:
  maxBodyMiB: 16
  # The tokens that all workers can cache together, in millions.
  cachedMillionTokens: 100
  # The tokens of the prompts that are in flight or waiting at once, in millions.
  inFlightMillionTokens: 50

bindAddress: 0.0.0.0
ports:
  http: 8080
  admin: 9180
  picker: 9002
  # In the sidecar and picker modes, the gateway's own public port stays on loopback.
  loopback: 8081

picker:
  # Only a proxy with an override_host cluster, such as Istio, can use fallbacks.
  fallbacks: 0
envoy:
  image: envoyproxy/envoy:v1.40.2
  # Without the answers' bodies the picker does no work for a chunk, but it sees no usage.
  responseBodies: false
  resources:
    requests: {cpu: "1", memory: 256Mi}
    limits: {memory: 2Gi}

networkPolicy:
  enabled: true
  # Each of these is a list of NetworkPolicy peers.
  # Who may send requests. An empty list allows everyone.
  clients: []
  # Who may reach the admin port and the workers' ports, such as Prometheus.
  monitoring: []
  # In the picker mode, the Gateway's Pods. They may reach the picker and the workers' ports.
  proxies:
    - podSelector:
        matchExpressions: [{key: gateway.networking.k8s.io/gateway-name, operator: Exists}]
  # Keep everyone else away from the Pods with the workers' labels.
  protectWorkers: true

monitoring:
  # A PodMonitor and a PrometheusRule, for the Prometheus Operator.
  prometheusOperator: false
  # A ConfigMap that Grafana's sidecar loads.
  grafanaDashboard: false

# Two vLLM workers with a relay each, to try the chart with.
exampleWorkers:
  enabled: false
  image: vllm/vllm-openai:v0.33.0
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  replicas: 2
