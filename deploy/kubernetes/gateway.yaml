---
# Source: kvatlas/templates/gateway.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: kvatlas}
spec:
  maxUnavailable: 1
  selector: {matchLabels: {app: kvatlas}}
---
# Source: kvatlas/templates/gateway.yaml
apiVersion: v1
kind: ServiceAccount
metadata: {name: kvatlas}
---
# Source: kvatlas/templates/gateway.yaml
apiVersion: v1
kind: ConfigMap
metadata: {name: kvatlas}
data:
  kvatlas.toml: |
    [serve]
    admin-host = "0.0.0.0"
    admin-port = 9180
    drain-seconds = 100
    host = "0.0.0.0"
    max-body-bytes = "16777216"
    pod-options = "recover=http://{ip}:8091"
    pod-port = [8000]
    pod-selector = "app=kvatlas-worker"
    port = 8080
    processes = 1
    queue-seconds = 60
    request-log = "-"
    shared-state = "valkey://kvatlas-valkey:6379"
---
# Source: kvatlas/templates/gateway.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: kvatlas}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
---
# Source: kvatlas/templates/gateway.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: kvatlas}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: kvatlas}
subjects: [{kind: ServiceAccount, name: kvatlas}]
---
# Source: kvatlas/templates/gateway.yaml
apiVersion: v1
kind: Service
metadata: {name: kvatlas}
spec:
  selector: {app: kvatlas}
  ports:
    - {name: http, port: 8080}
---
# Source: kvatlas/templates/gateway.yaml
apiVersion: apps/v1
kind: Deployment
metadata: {name: kvatlas}
spec:
  replicas: 2
  selector: {matchLabels: {app: kvatlas}}
  strategy: {rollingUpdate: {maxUnavailable: 0}}
  template:
    metadata:
      labels: {app: kvatlas}
      annotations: {checksum/config: "09047ba16f233201f845d71c7d744e89f3709864161810b0116918aaaaf6bb67"}
    spec:
      serviceAccountName: kvatlas
      enableServiceLinks: false
      terminationGracePeriodSeconds: 120
      securityContext: {fsGroup: 65532}
      containers:
        - name: gateway
          image: "kvatlas:0.1.0"
          args: [serve, --config=/etc/kvatlas/kvatlas.toml]
          env:
            - name: KVATLAS_TOKEN
              valueFrom: {secretKeyRef: {"key":"token","name":"kvatlas"}}
          ports:
            - {name: admin, containerPort: 9180}
            - {name: http, containerPort: 8080}
          startupProbe: {httpGet: {path: /health, port: admin}, periodSeconds: 2, failureThreshold: 60}
          livenessProbe: {httpGet: {path: /health, port: admin}, timeoutSeconds: 5}
          readinessProbe:
            httpGet: {path: /ready, port: 8080, scheme: HTTP}
            periodSeconds: 2
            timeoutSeconds: 5
          # This pause lets the Service stop sending requests before the port closes.
          lifecycle: {preStop: {exec: {command: [sleep, "10"]}}}
          resources:
            requests: {cpu: "1", memory: 1268Mi}
            limits: {memory: 5096Mi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: config, mountPath: /etc/kvatlas}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: kvatlas}}
        - {name: tmp, emptyDir: {}}
