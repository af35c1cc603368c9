"""Agents' sessions of every shape, through a gateway before two real servers of one engine.

docs/tokenizing.md says how to start the servers. Each recorded case that they accept begins one
session. Each later turn adds an answer and the case's own messages again.
"""

import json
import random
import re
import secrets
import urllib.error
import urllib.request
from dataclasses import dataclass
from typing import NamedTuple

import pytest

from tests.live.prompt_cases import OUTPUT_LIMITS
from tests.live.servers import running_gateway
from tests.support import prompts

TURNS = 5
SESSIONS_AT_ONCE = 8
WORDS = "harbour boat rope tide gull crate lantern map storm anchor café 灯台 net dock sail".split()  # noqa: SIM905
OPENING_ROLES = ("system", "developer", "System", "root")
CACHED_TOKENS = re.compile(rb'"(?:cached_tokens|cache_read_input_tokens)": ?(\d+)')


class Reply(NamedTuple):
    worker: str
    predicted: int
    cached: int


@dataclass
class Session:
    name: str
    path: str
    case: dict
    history: list
    worker: str | None = None
    turns: int = 0

    def next_body(self, rng):
        """Add a turn, and return the whole request."""
        field = "input" if self.path == "/v1/responses" else "messages"
        given = self.case[field]
        messages = [{"role": "user", "content": given}] if isinstance(given, str) else given
        opening = 0
        while opening < len(messages) and messages[opening].get("role") in OPENING_ROLES:
            opening += 1
        task = {"role": "user", "content": " ".join(rng.choices(WORDS, k=rng.randint(40, 120)))}
        if self.turns == 0:
            self.history += messages[:opening]
        else:
            self.history.append({"role": "assistant", "content": "I have done it."})
        self.history += [task, *messages[opening:]]
        return {**OUTPUT_LIMITS[self.path], **self.case, field: self.history}


@pytest.fixture
def gateway(request):
    workers = request.config.getoption("--worker")
    if len(workers) < 2:
        pytest.skip("needs two real servers of one engine: --worker=URL --worker=URL")
    with running_gateway(request, workers) as gateway:
        yield gateway


def all_sessions():
    cases = {
        (path, name): case["body"]
        for engine in ("vllm", "sglang")
        for path, table in prompts.recording(engine)["cases"].items()
        for name, case in table.items()
    }
    return [Session(name, path, body, []) for (path, name), body in cases.items()]


def send(url, body):
    """Return what the gateway predicted and the engine reported, or None if it was refused."""
    headers = {"content-type": "application/json"}
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    try:
        with urllib.request.urlopen(request, timeout=120) as response:
            counts = CACHED_TOKENS.findall(response.read())
    except urllib.error.HTTPError as error:
        error.close()
        return None
    predicted = int(response.headers["x-kvatlas-predicted-tokens"])
    # SGLang's Messages API leaves the count out on a miss.
    return Reply(response.headers["x-kvatlas-worker"], predicted, int(counts[-1]) if counts else 0)


def get(url):
    with urllib.request.urlopen(url) as response:
        return response.read().decode()


def test_sessions_of_every_shape_stay_on_their_worker_and_are_predicted(gateway):
    public, admin, _ = gateway
    model = json.loads(get(f"{public}/v1/models"))["data"][0]["id"]
    common = {"model": model, "cache_salt": secrets.token_hex()}  # The servers may be warm.
    rng = random.Random(0)
    waiting = all_sessions()
    rng.shuffle(waiting)
    active = []
    replies = []
    wrong = []
    follow_ups = 0
    moved = []
    while waiting or active:
        while waiting and len(active) < SESSIONS_AT_ONCE:
            active.insert(0, waiting.pop())
        # Another session speaks between two turns, since an engine's events can trail its answer.
        session = active.pop(rng.randrange(max(1, len(active) - 1)))
        # A first turn is not streamed, so that its status shows whether the shape is accepted.
        streams = session.turns > 0 and rng.random() < 0.5
        body = {**session.next_body(rng), **common, "stream": streams}
        if streams and session.path == "/v1/chat/completions":
            body["stream_options"] = {"include_usage": True}
        reply = send(public + session.path, body)
        session.turns += 1
        if reply is not None and session.turns < TURNS:
            active.append(session)
        if reply is None:
            assert session.turns == 1, f"a follow-up was refused: {session.path} {session.name}"
            continue
        replies.append(reply)
        if reply.predicted != reply.cached:
            wrong.append((session.path, session.name, session.turns, reply.predicted, reply.cached))
        if session.worker is not None:
            follow_ups += 1
            if reply.worker != session.worker:
                moved.append((session.path, session.name, session.turns))
        session.worker = reply.worker

    sources = re.findall(r'tokenized_total{.*source="(\w+)"} (\d+)', get(f"{admin}/metrics"))
    print(
        f"\n{len(replies) - follow_ups} shapes accepted; "
        f"{len(replies) - len(wrong)} of {len(replies)} requests predicted exactly; "
        f"{follow_ups - len(moved)} of {follow_ups} follow-ups stayed on their worker; "
        f"tokenized by {dict(sources)}\nwrong: {wrong}\nmoved: {moved}"
    )
    assert follow_ups >= 400
    assert len({reply.worker for reply in replies}) > 1
    assert sum(reply.cached > 0 for reply in replies) >= 0.95 * follow_ups
    assert len(moved) <= 0.05 * follow_ups
    assert len(wrong) <= 0.01 * len(replies)
