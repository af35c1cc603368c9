"""The workers behind a gateway: which exist, what they serve, their health, and their events."""
