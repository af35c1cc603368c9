"""The ZMQ sockets in this package share this context and these constants."""

from functools import cache

import zmq

MAX_MESSAGE_BYTES = 256 << 20
END_OF_REPLAY = b"\xff" * 8
"""The last reply of a replay has this sequence number, which is -1."""


@cache
def shared_context() -> "zmq.Context[zmq.Socket[bytes]]":
    """Return the process's context, which allows as many sockets as ZMQ can have."""
    context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
    context.set(zmq.MAX_SOCKETS, context.get(zmq.SOCKET_LIMIT))
    context.setsockopt(zmq.LINGER, 0)
    return context
