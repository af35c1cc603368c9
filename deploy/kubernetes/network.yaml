# Event sockets carry prompts and salts in clear text, and workers accept any salt. So only the
# gateways may reach the workers and Valkey.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: kvatlas-private}
spec:
  podSelector:
    matchExpressions: [{key: app, operator: In, values: [kvatlas-worker, kvatlas-valkey]}]
  policyTypes: [Ingress]
  ingress: [{from: [{podSelector: {matchLabels: {app: kvatlas}}}]}]
