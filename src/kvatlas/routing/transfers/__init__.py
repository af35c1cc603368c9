"""Routing in a fleet whose workers can move KV cache to each other.

`planner` weighs computing a prompt locally, pulling it and prefilling it elsewhere. `links` knows
how long transfers take, and `rules` has the alternatives to weighing.
"""
