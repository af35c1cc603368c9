"""The audit and the tenants' gateway, before real vLLM servers."""

import json
import urllib.request

import pytest
from openai import APIStatusError, NotFoundError, OpenAI

from tests.live.servers import add_tenants, audit, failed_entries, given_server, running_gateway


@pytest.mark.parametrize("option", ["--worker", "--hybrid"])
def test_a_sound_engine_is_isolated(request, option):
    code, cells = audit(given_server(request, option))
    assert (code, set(cells.values())) == (0, {"isolated"})


def test_long_embeddings_leak_where_their_pieces_lose_the_salt(request):
    code, cells = audit(given_server(request, "--embed-leaky"))
    assert cells["embeddings", False, "salt"] == "isolated"
    # vLLM takes no salt at all on /v2/embed.
    assert failed_entries(cells) == {"long embeddings": "leak", "/v2/embed": "leak"}
    assert code == 1


def test_without_caching_nothing_can_be_told(request):
    code, cells = audit(given_server(request, "--uncached"))
    assert (code, set(cells.values())) == (3, {"inconclusive"})


@pytest.fixture
def tenants(tmp_path):
    return add_tenants(tmp_path)


def gateway(request, option, file):
    return running_gateway(request, [given_server(request, option)], f"--tenants={file}")


def test_the_gateway_passes_the_audit(request, tenants):
    file, keys = tenants
    with gateway(request, "--worker", file) as (public, _, log):
        code, cells = audit(public, *[f"--key={key}" for key in keys])
        assert (code, set(cells.values())) == (0, {"isolated"}), log.read_text()
        assert cells["messages", True, "key+salt"] == "isolated"
        assert not any(key in log.read_text() for key in keys)
        print(f"\n{len(cells)} cells isolated")


def test_a_follow_up_is_its_tenants_alone_on_any_replica(request, tenants):
    file, keys = tenants
    with gateway(request, "--worker", file) as one, gateway(request, "--worker", file) as other:
        with OpenAI(base_url=f"{one.public}/v1", api_key=keys[0]) as owner:
            first = owner.responses.create(
                model="m", input="a long story " * 40, max_output_tokens=2
            )
        turn = {
            "model": "m",
            "input": "go on",
            "previous_response_id": first.id,
            "max_output_tokens": 2,
        }
        with OpenAI(base_url=f"{other.public}/v1", api_key=keys[0]) as owner:
            assert owner.responses.create(**turn).usage.input_tokens_details.cached_tokens > 100
            assert owner.responses.retrieve(first.id).id == first.id
        with (
            OpenAI(base_url=f"{other.public}/v1", api_key=keys[1]) as stranger,
            pytest.raises(NotFoundError),
        ):
            stranger.responses.create(**turn)


def test_the_gateway_refuses_the_embeddings_that_would_leak(request, tenants):
    file, keys = tenants
    with (
        gateway(request, "--embed-leaky", file) as (public, admin, _),
        OpenAI(base_url=f"{public}/v1", api_key=keys[0], max_retries=0) as client,
    ):
        assert client.embeddings.create(model="m", input="harbour " * 100).data
        with pytest.raises(APIStatusError, match="long embeddings, where it shares its cache"):
            client.embeddings.create(model="m", input="harbour " * 2000)
        with urllib.request.urlopen(f"{admin}/workers") as response:
            assert [one["verdict"] for one in json.load(response)[0]["isolation"]] == [
                "isolated",
                "leak",
                "isolated",
            ]
