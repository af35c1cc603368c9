resources: [workers.yaml, gateway.yaml, valkey.yaml, network.yaml]
images:
  - {name: kvatlas, newName: registry.example.com/kvatlas, newTag: 0.1.0}
