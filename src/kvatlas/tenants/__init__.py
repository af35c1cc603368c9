"""Who may use the gateway, and keeping their caches apart."""
