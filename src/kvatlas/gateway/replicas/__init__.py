"""What replicas of the gateway tell each other: their blocks, and their work in flight."""
