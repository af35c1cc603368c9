"""The HTTP server that every kvatlas program uses, and the handlers that the programs share."""
