apiVersion: v1
kind: ConfigMap
metadata: {name: kvatlas}
data:
  kvatlas.toml: |
    [serve]
    host = "0.0.0.0"
    admin-host = "0.0.0.0"
    admin-port = 9180
    workers-dns = ["http://kvatlas-workers:8000,recover=http://kvatlas-workers:8091"]
    shared-state = "valkey://kvatlas-valkey:6379"
    drain-seconds = 100
    request-log = "-"
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: kvatlas}
spec:
  replicas: 2
  selector: {matchLabels: {app: kvatlas}}
  template:
    metadata: {labels: {app: kvatlas}}
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 120
      containers:
        - name: gateway
          image: kvatlas
          args: [serve, --config=/etc/kvatlas/kvatlas.toml]
          env:
            - name: KVATLAS_TOKEN
              valueFrom: {secretKeyRef: {name: kvatlas, key: token}}
          ports: [{name: http, containerPort: 8080}, {name: admin, containerPort: 9180}]
          startupProbe: {httpGet: {path: /health, port: http}, periodSeconds: 2, failureThreshold: 60}
          readinessProbe: {httpGet: {path: /ready, port: http}, periodSeconds: 2}
          livenessProbe: {httpGet: {path: /health, port: http}, timeoutSeconds: 5}
          # This pause lets the Service stop sending requests before the port closes.
          lifecycle: {preStop: {exec: {command: [sleep, "10"]}}}
          resources: {requests: {cpu: "1", memory: 1Gi}}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
          volumeMounts: [{name: config, mountPath: /etc/kvatlas}, {name: tmp, mountPath: /tmp}]
      volumes: [{name: config, configMap: {name: kvatlas}}, {name: tmp, emptyDir: {}}]
---
apiVersion: v1
kind: Service
metadata: {name: kvatlas}
spec:
  selector: {app: kvatlas}
  ports: [{name: http, port: 8080}]
