apiVersion: v2
name: kvatlas
description: A gateway or endpoint picker that routes LLM requests on the workers' prefix caches
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
