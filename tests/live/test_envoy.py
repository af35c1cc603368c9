"""The gateway as the picker of a real Envoy, before two real vLLM servers."""

import asyncio
import io
import json
import random
import secrets

import aiohttp
import pytest

from tests.live.servers import add_tenants, audit, failed_entries, running_gateway
from tests.support.envoy import envoy
from tests.support.net import free_port
from tests.support.transfers import CHAT, Answer, new_text, request_for

pytestmark = pytest.mark.parametrize("bodies", [True, False], ids=["bodies", "no bodies"])


@pytest.fixture
def workers(request):
    workers = request.config.getoption("--worker")
    if len(workers) < 2:
        pytest.skip("needs two real vLLM servers: --worker=URL --worker=URL")
    return workers


async def ask(session, url, body):
    data = io.BytesIO(json.dumps(body).encode())
    async with session.post(url, data=data, headers={"content-type": "application/json"}) as got:
        text = await got.text()
    assert not body.get("stream") or text.endswith("data: [DONE]\n\n")
    events = [line.removeprefix("data: ") for line in text.splitlines() if "{" in line]
    return Answer(got.status, got.headers, list(map(json.loads, events)))


async def test_conversations_arrive_intact_stay_warm_and_are_predicted(request, workers, bodies):
    port = free_port()
    rng = random.Random(0)
    chats = [{"salt": secrets.token_hex(4), "messages": []} for _ in range(20)]
    exact = warm = 0
    with running_gateway(request, workers, f"--picker-port={port}"):
        async with envoy(f"127.0.0.1:{port}", bodies) as url, aiohttp.ClientSession() as session:
            for number, chat in enumerate(rng.sample(chats * 5, 100)):
                chat["messages"].append({"role": "user", "content": new_text(30)})
                body = request_for(CHAT, "", messages=chat["messages"])
                padding = {"user": "x" * 1_000_000} if number % 10 == 0 else {}
                streaming = {"stream": True, "stream_options": {"include_usage": True}}
                options = {"cache_salt": chat["salt"], **padding, **rng.choice([{}, streaming])}
                answer = await ask(session, url + CHAT, body | options)
                cold = await ask(session, workers[0] + CHAT, body | {"cache_salt": new_text(4)})
                assert answer.text == cold.text
                exact += answer.predicted == answer.cached
                warm += answer.worker == chat.get("worker") and answer.cached > 0
                chat["worker"] = answer.worker
                chat["messages"].append({"role": "assistant", "content": answer.text})
    print(f"\n{exact} of 100 predicted exactly; {warm} of 80 follow-ups were warm")
    assert exact >= 99
    assert warm >= 76


async def test_the_audit_passes_with_two_tenants(request, workers, tmp_path, bodies):
    port = free_port()
    file, keys = add_tenants(tmp_path)
    with running_gateway(request, workers, f"--picker-port={port}", f"--tenants={file}"):
        async with envoy(f"127.0.0.1:{port}", bodies) as url:
            flags = [f"--key={key}" for key in keys]
            code, cells = await asyncio.to_thread(audit, url, *flags)
    print(f"\n{len(cells)} cells")
    assert (code, failed_entries(cells)) == (0, {})
