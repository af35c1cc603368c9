"""Gateways in front of workers that move KV cache, and the checks that every such test makes."""

import asyncio
import json
import re
import secrets
from typing import NamedTuple

import aiohttp
import pytest

from kvatlas.routing.transfers.rules import TransferMode, TransferRules
from tests.support.net import until
from tests.support.tap import Tap

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
ALWAYS = TransferRules(TransferMode.ALWAYS, TransferMode.ALWAYS)
PEER = {
    "kv_connector": "OffloadingConnector",
    "kv_connector_extra_config": {"secondary_tiers": [{"type": "p2p"}]},
}


def nixl(role, lease=30, **fields):
    options = {"kv_lease_duration": lease}
    connector = {"kv_connector": "NixlConnector", "kv_role": f"kv_{role}"}
    return {**connector, "kv_connector_extra_config": options, **fields}


def new_text(words=60):
    """Return a text that no cache holds."""
    return " ".join(secrets.token_hex(1) for _ in range(words))


def request_for(path, text, **fields):
    """Return a greedy request for a few tokens, on any of the routes that generate."""
    messages = [{"role": "user", "content": text}]
    by_path = {
        COMPLETIONS: {"prompt": text, "max_tokens": 8},
        "/v1/responses": {"input": text, "max_output_tokens": 8},
    }
    body = by_path.get(path, {"messages": messages, "max_tokens": 8})
    return {"model": "m", "temperature": 0, **body, **fields}


class Answer(NamedTuple):
    status: int
    headers: dict
    events: list
    """The JSON of the body, or of each event of a stream."""

    @property
    def worker(self):
        return self.headers["x-kvatlas-worker"]

    @property
    def prefiller(self):
        return self.headers.get("x-kvatlas-prefill-worker")

    @property
    def peer(self):
        return self.headers.get("x-kvatlas-pulled-from")

    @property
    def predicted(self):
        return int(self.headers["x-kvatlas-predicted-tokens"])

    @property
    def cached(self):
        pattern = r'"(?:cached_tokens|cache_read_input_tokens)": (\d+)'
        return max(map(int, re.findall(pattern, json.dumps(self.events))), default=0)

    @property
    def error(self):
        return self.events[0]["error"]

    @property
    def text(self):
        """The generated text of all choices. The answer must have succeeded."""
        assert self.status == 200, self.events
        assert not any(event.get("error") for event in self.events), self.events
        return "".join(map(_text_of, self.events))


def _text_of(event):
    if "choices" in event:
        parts = (one.get("message") or one.get("delta") or one for one in event["choices"])
        return "".join(part.get("content") or part.get("text") or "" for part in parts)
    if event.get("type") == "response.output_text.delta":
        return event["delta"]
    if event.get("type") == "content_block_delta":
        return event["delta"]["text"]
    parts = [part for item in event.get("output", [event]) for part in item.get("content", ())]
    return "".join(part["text"] for part in parts)


async def post(session, url, body, headers=None):
    async with session.post(url, json=body, headers=headers) as response:
        text = await response.text()
    events = re.findall(r"^data: ?(\{.*)", text, re.MULTILINE) or [text]
    headers = {name.lower(): value for name, value in response.headers.items()}
    return Answer(response.status, headers, list(map(json.loads, events)))


async def metric(session, url, name, label=""):
    """Return the sum of a worker's samples of `name` whose labels contain some text."""
    async with session.get(f"{url}/metrics") as response:
        samples = re.findall(rf"^{name}(\{{.*\}})? (\S+)", await response.text(), re.MULTILINE)
    return sum(float(value) for labels, value in samples if label in labels)


class TransferFleet:
    """A gateway that reaches a sender and a receiver of blocks, each through a tap."""

    def __init__(self, gateway, sender, receiver):
        self.gateway = gateway
        self.session = gateway.session
        self.sender = sender
        self.receiver = receiver

    @classmethod
    async def start(cls, cluster, sender, receiver, *others, options=("", ""), **settings):
        taps = [await cluster.tap(Tap(url)) for url in (sender, receiver)]
        workers = [tap.url + option for tap, option in zip(taps, options, strict=True)]
        settings = {"transfer_rules": ALWAYS, "poll_seconds": 0.5, **settings}
        fleet = cls(await cluster.gateway(*workers, *others, **settings), *taps)
        fleet.expired_at_start = await fleet.expired_leases()
        return fleet

    async def ask(self, body, path=COMPLETIONS, headers=None):
        return await post(self.session, self.gateway.url + path, body, headers)

    async def ask_directly(self, tap, body, path=COMPLETIONS):
        return await post(self.session, tap.upstream + path, body)

    async def cold_text(self, body, path=COMPLETIONS):
        """Return what one server answers by itself, under a salt that nothing else has."""
        cold = {**body, "cache_salt": secrets.token_hex(8), "stream": False}
        cold.pop("stream_options", None)
        answer = await self.ask_directly(self.receiver, cold, path)
        if answer.status == 404:
            pytest.skip(f"these workers do not serve {path}; real vLLM servers do")
        return answer.text

    async def right_answer(self, body, path=COMPLETIONS, headers=None):
        """Send a request, and check its text and that the sender holds nothing afterwards."""
        expected = await self.cold_text(body, path)
        answer = await self.ask(body, path, headers)
        assert answer.text == expected
        await self.sender_is_freed()
        return answer

    async def fetched_tokens(self, tap=None):
        url = (tap or self.receiver).upstream
        return await metric(self.session, url, "vllm:prompt_tokens_by_source_total", "external")

    async def expired_leases(self):
        name = "vllm:nixl_num_kv_expired_reqs_total"
        return await metric(self.session, self.sender.upstream, name)

    async def sender_usage(self):
        return await metric(self.session, self.sender.upstream, "vllm:kv_cache_usage_perc")

    async def sender_is_freed(self):
        """Wait until no block is pinned and no load is reserved, without any lease having ended."""

        async def is_free():
            return not await self.sender_usage()

        await until(is_free, 5)
        await self.gateway.every_worker(lambda worker: not worker["requests_in_flight"])
        assert await self.expired_leases() == self.expired_at_start

    async def cordon(self, tap, cordoned=True):
        order = {"url": tap.url, "cordoned": cordoned}
        async with self.session.post(
            f"{self.gateway.admin}/workers/cordon", json=order
        ) as response:
            assert response.status == 200

    async def indexed(self):
        """Wait until the gateway has the events that the workers have published so far."""
        # A worker publishes a prompt's blocks no later than its answer, so the events are on
        # their way, and two equal readings in a row with a request between them are enough.
        previous = None
        while previous != (blocks := [one["listeners"] for one in await self.gateway.workers()]):
            previous = blocks
            await self.sender_usage()


async def leave_during(fleet, body, stage):
    """Send a request, and close its connection as soon as the coroutine `stage` has ended."""
    async with aiohttp.ClientSession() as session:
        sending = asyncio.create_task(post(session, fleet.gateway.url + COMPLETIONS, body))
        await stage
        assert not sending.done()
        sending.cancel()
        await asyncio.wait([sending])
