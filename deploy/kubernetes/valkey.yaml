---
# Source: kvatlas/templates/valkey.yaml
apiVersion: v1
kind: Service
metadata: {name: kvatlas-valkey}
spec:
  selector: {app: kvatlas-valkey}
  ports: [{name: valkey, port: 6379}]
---
# Source: kvatlas/templates/valkey.yaml
# Valkey keeps nothing for longer than a quota lasts, so it needs no volume.
apiVersion: apps/v1
kind: Deployment
metadata: {name: kvatlas-valkey}
spec:
  strategy: {type: Recreate}
  selector: {matchLabels: {app: kvatlas-valkey}}
  template:
    metadata: {labels: {app: kvatlas-valkey}}
    spec:
      automountServiceAccountToken: false
      containers:
        - name: valkey
          image: "valkey/valkey:8"
          args: [valkey-server, --save, ""]
          resources: {requests: {cpu: 100m, memory: 128Mi}}
