"""A worker's part in transfers comes from its engine, unless the operator names it."""

import json

import pytest

from kvatlas.engines import ENGINES
from kvatlas.engines.adapter import ServerPages
from kvatlas.engines.transfers import PeerAddress, TransferSetup
from kvatlas.engines.vllm_transfers import CONFIG_PATH
from kvatlas.fleet.settings import WorkerSpec
from tests.support.transfers import PEER, nixl
from tests.support.trtllm import Trtllm

NIXL_METRICS = b'vllm:nixl_num_kv_expired_reqs_total{engine="0"} 0.0\n'
PEER_METRICS = b'vllm:kv_offload_config_info{engine="0",tier="1:p2p"} 1.0\n'


def stated_by_vllm(metrics, config=None, host="10.0.0.7"):
    bodies = {"/metrics": metrics}
    if config is not None:
        env = {"VLLM_P2P_SIDE_CHANNEL_HOST": host, "VLLM_P2P_SIDE_CHANNEL_PORT": 5710}
        info = {"vllm_config": {"kv_transfer_config": config}, "vllm_env": env}
        bodies[CONFIG_PATH] = json.dumps(info).encode()
    return ENGINES["vllm"].describe(ServerPages("http://w:8000", bodies)).transfers


def test_vllm_outside_its_development_mode_shows_its_connectors_but_no_role_or_address():
    assert stated_by_vllm(b"") == TransferSetup()
    assert stated_by_vllm(NIXL_METRICS) == TransferSetup(has_handoffs=True)
    assert stated_by_vllm(PEER_METRICS) == TransferSetup(pulls=True)


def test_vllms_configuration_gives_the_role_the_lease_and_the_peer_address():
    connectors = {"connectors": [nixl("producer", lease=7), PEER]}
    both = {"kv_connector": "MultiConnector", "kv_connector_extra_config": connectors}
    assert stated_by_vllm(NIXL_METRICS + PEER_METRICS, both) == TransferSetup(
        role="prefill", has_handoffs=True, lease_seconds=7, pulls=True, peer=("10.0.0.7", 5710)
    )
    assert stated_by_vllm(PEER_METRICS, PEER, host="0.0.0.0").peer == ("w", 5710)


def test_a_producer_with_another_connector_stays_an_ordinary_worker():
    push = nixl("producer") | {"kv_connector": "NixlPushConnector"}
    assert stated_by_vllm(NIXL_METRICS, push) == TransferSetup(has_handoffs=False)


def test_the_options_are_read():
    spec = WorkerSpec.parse("http://w:8000, Role = Prefill ,peer=[::1]:5710")
    assert (spec.role, spec.peer) == ("prefill", PeerAddress("::1", 5710))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("role=producer", "role= must be one of prefill, decode, both"),
        ("peer=host", "peer= must be HOST:PORT"),
        ("peer=host:70000", "peer= must be HOST:PORT"),
        ("engine=trtllm,role=decode", "role=decode is not supported for trtllm"),
        ("engine=sglang,peer=host:1", "peer= is not supported for sglang"),
    ],
)
def test_a_bad_option_names_its_cause(options, message):
    with pytest.raises(ValueError, match=message):
        WorkerSpec.parse(f"http://w:8000,{options}")


async def test_a_tensorrt_llm_server_with_a_role_is_not_supported(cluster):
    engine = await cluster.engine(kind=Trtllm)
    gateway = await cluster.gateway(f"{engine.url},role=prefill")
    [worker] = await gateway.workers()
    assert not worker["up"]
    assert "role=prefill is not supported for trtllm" in worker["problem"]
