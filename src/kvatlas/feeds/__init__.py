"""This package moves KV events over the network: it subscribes, recovers and publishes.

`subscribe.py` is the entry point for receiving events, and `publisher.py` for sending them.
"""
