"""How each engine turns a request into a prompt, and how it can be asked for the tokens."""
