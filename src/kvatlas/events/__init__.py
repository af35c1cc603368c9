"""The event model, and one codec per wire format."""
