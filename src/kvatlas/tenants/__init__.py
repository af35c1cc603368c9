"""The gateway's tenants: their file, their API keys, and the isolation of their requests."""
