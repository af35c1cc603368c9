"""These tests run on `kvatlas worker` processes, or on real vLLM servers if options name some."""

import contextlib
import json

import pytest

from tests.support.net import kvatlas_process
from tests.support.transfers import PEER, TransferFleet, nixl


@pytest.fixture(scope="session")
def server(pytestconfig):
    """Return a function that gives the URL of a worker that lasts for all the tests."""
    configs = {
        "prefill": nixl("producer"),
        "decode": nixl("consumer"),
        "short-lease-prefill": nixl("producer", lease=1),
        "peer": PEER,
        "other-peer": PEER,
    }
    urls = {name: pytestconfig.getoption(f"--{name}") for name in configs}
    are_real = any(urls.values())

    def url_of(name):
        if urls[name] is None:
            if are_real:
                pytest.skip(f"needs a real vLLM server: --{name}=URL")
            flags = "--model=tiny", "--served-model-name=m", "--max-model-len=4096"
            config = f"--kv-transfer-config={json.dumps(configs[name])}"
            _, [urls[name]], _ = stack.enter_context(kvatlas_process("worker", *flags, config))
        return urls[name]

    with contextlib.ExitStack() as stack:
        yield url_of


@pytest.fixture
async def pair(cluster, server):
    return await TransferFleet.start(cluster, server("prefill"), server("decode"))


@pytest.fixture
async def peers(cluster, server):
    return await TransferFleet.start(cluster, server("peer"), server("other-peer"))
