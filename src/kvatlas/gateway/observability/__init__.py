"""What the gateway tells operators: request records, history, logs and metrics."""
