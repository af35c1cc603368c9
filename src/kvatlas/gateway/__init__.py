"""`kvatlas serve`: an OpenAI-compatible gateway that routes on the index."""
