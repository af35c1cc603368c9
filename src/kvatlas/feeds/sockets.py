"""What the ZMQ sockets that read from engines share."""

from functools import cache

import zmq

MAX_MESSAGE_BYTES = 256 << 20


@cache
def context() -> "zmq.Context[zmq.Socket[bytes]]":
    shared: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
    shared.set(zmq.MAX_SOCKETS, shared.get(zmq.SOCKET_LIMIT))
    shared.setsockopt(zmq.LINGER, 0)
    return shared
