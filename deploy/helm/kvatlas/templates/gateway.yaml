{{- $name := .Release.Name }}
{{- $mode := .Values.mode }}
{{- $tlsSecret := include "kvatlas.tlsSecret" . }}
{{- if not (has $mode (list "proxy" "sidecar" "picker")) }}
{{- fail (printf "mode must be proxy, sidecar or picker, not %q" $mode) }}
{{- end }}
{{- if and (eq $mode "sidecar") .Values.tlsSecret }}
{{- fail "the sidecar mode has no TLS; use the proxy mode, or end TLS before the Service" }}
{{- end -}}
apiVersion: v1
kind: ConfigMap
metadata: {name: {{ $name }}}
data:
  {{- include "kvatlas.files" . | nindent 2 }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: {{ $name }}}
spec:
  replicas: {{ int .Values.replicas }}
  selector: {matchLabels: {app: {{ $name }}}}
  strategy: {rollingUpdate: {maxUnavailable: 0}}
  template:
    metadata:
      labels: {app: {{ $name }}}
      annotations: {checksum/config: {{ include "kvatlas.files" . | sha256sum | quote }}}
    spec:
      serviceAccountName: {{ $name }}
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 20 }}
      securityContext: {fsGroup: 65532}
      {{- if eq $mode "sidecar" }}
      initContainers:
        # A container of this kind is stopped only after the gateway has drained.
        - name: envoy
          image: {{ .Values.envoy.image | quote }}
          restartPolicy: Always
          command: [envoy, --disable-hot-restart, --concurrency, "2", -c, /etc/kvatlas/envoy.yaml]
          ports: [{name: http, containerPort: {{ int .Values.ports.http }}}]
          resources: {{ toJson .Values.envoy.resources }}
          securityContext:
            {{- include "kvatlas.securityContext" . | nindent 12 }}
          volumeMounts: [{name: config, mountPath: /etc/kvatlas}]
      {{- end }}
      containers:
        - name: gateway
          image: {{ include "kvatlas.image" . | quote }}
          args: [serve, --config=/etc/kvatlas/kvatlas.toml]
          env:
            - name: KVATLAS_TOKEN
              valueFrom: {secretKeyRef: {{ include "kvatlas.tokenKey" . }}}
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: admin, containerPort: {{ int .Values.ports.admin }}}
            {{- if eq $mode "proxy" }}
            - {name: http, containerPort: {{ int .Values.ports.http }}}
            {{- else if eq $mode "picker" }}
            - {name: grpc, containerPort: {{ int .Values.ports.picker }}}
            {{- end }}
          startupProbe: {httpGet: {path: /health, port: admin}, periodSeconds: 2, failureThreshold: 60}
          livenessProbe: {httpGet: {path: /health, port: admin}, timeoutSeconds: 5}
          readinessProbe:
            {{- if eq $mode "picker" }}
            tcpSocket: {port: grpc}
            {{- else }}
            httpGet: {path: /ready, port: {{ int .Values.ports.http }}, scheme: {{ ternary "HTTP" "HTTPS" (empty $tlsSecret) }}}
            {{- end }}
            periodSeconds: 2
            timeoutSeconds: 5
          # This pause lets the Service stop sending requests before the port closes.
          lifecycle: {preStop: {exec: {command: [sleep, "10"]}}}
          resources:
            requests: {cpu: {{ ternary 1 (add1 .Values.processes) (eq (int .Values.processes) 1) | quote }}, memory: {{ include "kvatlas.usualMiB" . }}Mi}
            limits: {memory: {{ include "kvatlas.mostMiB" . }}Mi}
          securityContext:
            {{- include "kvatlas.securityContext" . | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/kvatlas}
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.tenantsSecret }}
            - {name: tenants, mountPath: /etc/kvatlas-tenants}
            {{- end }}
            {{- if $tlsSecret }}
            - {name: tls, mountPath: /etc/kvatlas-tls}
            {{- end }}
      volumes:
        - {name: config, configMap: {name: {{ $name }}}}
        - {name: tmp, emptyDir: {}}
        {{- with .Values.tenantsSecret }}
        - {name: tenants, secret: {secretName: {{ quote . }}, defaultMode: 256}}
        {{- end }}
        {{- with $tlsSecret }}
        - {name: tls, secret: {secretName: {{ quote . }}, defaultMode: 256}}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata: {name: {{ $name }}}
spec:
  selector: {app: {{ $name }}}
  ports:
    {{- if eq $mode "picker" }}
    - {name: grpc-ext-proc, port: {{ int .Values.ports.picker }}, appProtocol: http2}
    {{- else }}
    - {name: http, port: {{ int .Values.ports.http }}}
    {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: {{ $name }}}
spec:
  maxUnavailable: 1
  selector: {matchLabels: {app: {{ $name }}}}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: {{ $name }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: {{ $name }}}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  {{- with include "kvatlas.pool" . }}
  - apiGroups: [inference.networking.k8s.io]
    resources: [inferencepools]
    resourceNames: [{{ quote . }}]
    verbs: [list, watch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: {{ $name }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects: [{kind: ServiceAccount, name: {{ $name }}}]
