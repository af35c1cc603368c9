"""The worker's side of vLLM's two transfer protocols: handoffs, and pulls from a peer.

Requests and answers have vLLM's `kv_transfer_params`. The blocks themselves travel over HTTP, in a
format that only these workers share. Unlike vLLM, a receiver checks that they are for its own
tokens and scope.
"""
