"""The integrity check, which tests from outside that a cache hit does not change the answer.

A warm request and a cold one, under a new salt, must give nearly the same logprobs. `check` runs
the whole. `completer` sends the requests, `layout` finds out where hits can end, `tolerance` tells
noise from faults, `shapes` lists the sequences of requests to try, and `trial` sends one of them.
"""
