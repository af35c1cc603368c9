import pytest

from kvatlas.feeds.endpoint import Endpoint, Side


@pytest.mark.parametrize(
    ("text", "address", "side"),
    [
        (" TCP://pod-1.svc:5557 ", "tcp://pod-1.svc:5557", Side.EITHER),
        ("tcp://*:5557", "tcp://*:5557", Side.BIND),
        ("Bind:tcp://localhost:5557", "tcp://127.0.0.1:5557", Side.BIND),
        ("connect:tcp://[::1]:5557", "tcp://[::1]:5557", Side.CONNECT),
        ("tcp://0.0.0.0:5557", "tcp://127.0.0.1:5557", Side.EITHER),
        ("ipc:///run/kv", "ipc:///run/kv", Side.CONNECT),
    ],
)
def test_an_endpoint_is_parsed_into_its_address_and_side(text, address, side):
    assert Endpoint.parse(text, Side.EITHER) == Endpoint(address, side)


@pytest.mark.parametrize(
    "text", ["", "a:1", "tcp://a", "tcp://a:0", "tcp://a:65536", "http://a:1", "connect:tcp://*:1"]
)
def test_an_invalid_endpoint_is_refused(text):
    with pytest.raises(ValueError, match="invalid ZMQ endpoint"):
        Endpoint.parse(text, Side.CONNECT)
