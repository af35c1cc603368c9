"""Event transport."""
