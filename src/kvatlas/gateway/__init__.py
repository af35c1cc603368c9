"""`kvatlas serve`: the gateway between clients and workers.

A front end in `frontends` hands each request to `pipeline`, which is the place to start reading.
"""
