---
# Source: kvatlas/templates/network.yaml
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: kvatlas}
spec:
  podSelector: {matchLabels: {app: kvatlas}}
  policyTypes: [Ingress]
  ingress:
    - {ports: [{port: 8080}], from: []}
---
# Source: kvatlas/templates/network.yaml
# Event sockets carry prompts and salts in clear text, and workers accept any salt. Workers reach
# each other for transfers.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: kvatlas-private}
spec:
  podSelector: {matchLabels: {"app":"kvatlas-worker"}}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {matchLabels: {app: kvatlas}}
        - podSelector: {matchLabels: {"app":"kvatlas-worker"}}
---
# Source: kvatlas/templates/network.yaml
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: kvatlas-valkey}
spec:
  podSelector: {matchLabels: {app: kvatlas-valkey}}
  policyTypes: [Ingress]
  ingress: [{from: [{podSelector: {matchLabels: {app: kvatlas}}}]}]
