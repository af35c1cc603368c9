"""The HTTP clients that reach engines and other kvatlas servers."""
