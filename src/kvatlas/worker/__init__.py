"""`kvatlas worker`: a small CPU engine on `kvatlas.cache`, with vLLM's routes, events and metrics.

A request passes from `app` to `generation` or `embedding`, which turn its prompts into sequences.
`engine_loop` runs those on `engine`, which batches them and calls the model in `model`.
"""
