import contextlib
import shutil
import signal

import pytest
import uvloop
from hypothesis import HealthCheck, settings

from tests.support.cluster import Cluster
from tests.support.models import FOLDER
from tests.support.tokenizer import write_tokenizer

pytest.register_assert_rewrite(
    "tests.live.conversations", "tests.live.servers", "tests.support.transfers"
)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")

# `nohup` and `&` ignore these. Processes under test would inherit that, but not a handler.
for number in signal.SIGHUP, signal.SIGINT:
    if signal.getsignal(number) is signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


def pytest_asyncio_loop_factories():
    return {"uvloop": uvloop.new_event_loop}


def pytest_addoption(parser):
    parser.addoption(
        "--worker",
        action="append",
        default=[],
        metavar="URL",
        help="a real vLLM server for tests/live; give two or more",
    )
    parser.addoption(
        "--vllm-command",
        metavar="COMMAND",
        help="how tests/live starts vLLM; {port} in it is filled in",
    )
    parser.addoption(
        "--sglang-command",
        metavar="COMMAND",
        help="how tests/live starts SGLang; {port} in it is filled in",
    )
    parser.addoption(
        "--sglang",
        action="append",
        default=[],
        metavar="URL",
        help="a real SGLang server for tests/live/test_sglang.py; give two",
    )
    parser.addoption("--sglang-embed", metavar="URL", help="a real SGLang server that embeds")
    for kind in ("hybrid", "window", "vision", "embed", "embed-leaky", "uncached"):
        parser.addoption(f"--{kind}", metavar="URL", help="a real vLLM server of that kind")
    for role in ("prefill", "decode", "short-lease-prefill", "peer", "other-peer"):
        parser.addoption(f"--{role}", metavar="URL", help="a real vLLM server for tests/transfers")
    parser.addoption(
        "--noise",
        type=float,
        default=0,
        help="the nats by which those servers' logprobs may differ",
    )
    parser.addoption(
        "--sglang-pair",
        metavar="URL,URL",
        help="a real SGLang prefiller and its decoder, for tests/live/test_sglang_pair.py",
    )
    parser.addoption(
        "--kubeconfig",
        metavar="FILE",
        help="an administrator's access to an API server without nodes, for tests/kubernetes",
    )
    parser.addoption(
        "--download", action="store_true", help="also run the tests that need SmolLM2's weights"
    )
    parser.addoption(
        "--gateway-arg",
        action="append",
        default=[],
        help="a further argument for the gateways in tests/live, such as --chat-template=FILE",
    )


@pytest.fixture(scope="session")
def tokenizer_folder(tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="session")
def adaptable_model(tmp_path_factory):
    """A checkpoint with a tokenizer, which the adapter `llama-lora` fits."""
    return write_tokenizer(
        shutil.copytree(FOLDER / "llama", tmp_path_factory.mktemp("model") / "llama")
    )


@pytest.fixture
async def cluster(tokenizer_folder):
    async with contextlib.AsyncExitStack() as stack:
        yield Cluster(stack, tokenizer_folder)
