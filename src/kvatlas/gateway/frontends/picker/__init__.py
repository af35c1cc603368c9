"""The endpoint picker: a front end in which Envoy carries the bytes, and kvatlas only decides.

Envoy opens one gRPC stream of its ext_proc protocol for each HTTP request. `server` accepts those
streams, `stream` reads and writes their messages, and `exchange` takes each request through the
pipeline. These invariants keep a request from losing its salt, and an answer from losing a token:

1. A stream never ends with the status OK before Envoy has closed it, because that status tells
   Envoy to carry on without the picker. Every fault ends the stream with an error.
2. Every request passes the key check and the list of routes, also one that has no body.
3. The picker always overwrites the destination, and removes the headers with which a client could
   steer llm-d's sidecar.
4. A configuration of Envoy in which the picker would not see and replace the whole body is refused.
5. With tenants, an answer is withheld if Envoy says that it came from a worker that has not passed
   the request's canaries.

This package needs the extra `kvatlas[picker]`.
"""
