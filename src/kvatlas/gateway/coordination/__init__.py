"""The part of the gateway that exists once, however many processes serve the public port.

It owns the fleet, admission, the router, the canaries and the records. It sees no request body and
no chunk of an answer.
"""
