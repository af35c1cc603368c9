# The other files in this folder are rendered from the chart with these values, by `make manifests`.
tokenSecret: kvatlas
valkey: {enabled: true}
exampleWorkers: {enabled: true}
