"""Carrying out the transfers that the router has decided on.

An engine trusts a transfer's fields blindly. After most mistakes it answers 200 with wrong text,
and caches the wrong blocks. So these invariants hold for every request:

1. The gateway owns the transfer fields. It refuses a client's own wherever it makes transfers, and
   malformed ones everywhere (`permission`, and `api.transfer_params`).
2. Both legs of a handoff get the same body, and so the same prompt, adapter and salt. The first leg
   alone is limited to one token (`sequential`).
3. Nothing is transferred for a request with a hazard, such as several prompts, `n` above 1 or
   `prompt_logprobs`, unless the engine's protocol lists that hazard as safe (`permission`). Nor
   is a prompt handed off whose length makes the engine lose a block (`Router.is_handoff_faulty`).
4. A handoff that nears its lease is dropped, and an answer that may have been computed from blocks
   whose lease had ended is never passed on (`sequential`).
5. The prefiller is freed on every exit, also when the client leaves (`sequential`, `concurrent`).
6. The client gets nothing before the first token, so a failed transfer can be retried without it,
   also if the error is a stream's first event (`attempt`).
7. A prefiller that returns no parameters is reported, and gets no more first legs
   (`coordination.transfers`).
8. With tenants, a worker takes part in a kind of transfer only once a canary has shown that this
   path keeps two salts apart (`canaries`).
"""
