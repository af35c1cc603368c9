"""`kvatlas audit`: every way to tell callers apart, on every way in."""
