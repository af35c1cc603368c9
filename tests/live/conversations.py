"""Interleaved chats with salts and tools, for a gateway before real servers of any engine."""

import json
import random
import re
import secrets
from dataclasses import dataclass, field

from openai import OpenAI

from tests.live.servers import call

REQUESTS = 240
TURNS = 6
WORDS = "harbour boat rope tide gull crate lantern map storm anchor café 灯台 net dock sail".split()  # noqa: SIM905
TOOLS = [
    {
        "type": "function",
        "function": {
            "parameters": {"type": "object", "properties": {"port": {"type": "string"}}},
            "description": "The height of the tide, in <metres>",
            "name": "tide",
        },
    },
    {"type": "function", "function": {"name": "weather"}},
]


@dataclass
class Conversation:
    salt: str | None
    tools: bool
    messages: list = field(default_factory=list)
    worker: str | None = None
    turns: int = 0


def add_turn(conversation, rng, run):
    def text(words):
        return " ".join(rng.choices(WORDS, k=words))

    if not conversation.messages:
        # Servers may be warm from an earlier run, so this one's first block is its own.
        conversation.messages.append({"role": "system", "content": f"{run} {text(30)}"})
    elif conversation.tools and rng.random() < 0.5:
        function = {"name": "tide", "arguments": json.dumps({"port": text(2)})}
        tool_call = {"id": "call-1", "type": "function", "function": function}
        conversation.messages += [
            {"role": "assistant", "content": None, "tool_calls": [tool_call]},
            {"role": "tool", "tool_call_id": "call-1", "content": text(8)},
        ]
    content = text(rng.randint(5, 40))
    parts = [{"type": "text", "text": content}, {"type": "text", "text": "Be brief."}]
    conversation.messages.append({"role": "user", "content": rng.choice([content, content, parts])})


def ask(client, model, conversation, rng, run):
    """Return the response's headers, the reply, and the cached tokens that the engine reported."""
    stream = rng.random() < 0.5
    tools = [{"type": "function", "function": {"name": f"run_{run}"}}, *TOOLS]
    raw = client.chat.completions.with_raw_response.create(
        model=model,
        messages=conversation.messages,
        max_tokens=rng.randint(2, 12),
        temperature=0,
        extra_body={"cache_salt": conversation.salt} if conversation.salt else None,
        **({"tools": tools} if conversation.tools else {}),
        **({"stream": True, "stream_options": {"include_usage": True}} if stream else {}),
    )
    if stream:
        chunks = list(raw.parse())
        reply = "".join(c.choices[0].delta.content or "" for c in chunks if c.choices)
        usage = chunks[-1].usage
    else:
        answer = raw.parse()
        reply, usage = answer.choices[0].message.content, answer.usage
    details = usage.prompt_tokens_details  # SGLang leaves this out if nothing was cached.
    return raw.headers, reply, details.cached_tokens if details else 0


def check_conversations(gateway, *, back_to_back=True):
    """Check that the predictions equal the cached tokens, and that follow-ups stay warm.

    Without `back_to_back`, another conversation always speaks between two turns.
    """
    rng, run = random.Random(0), secrets.token_hex(4)
    salts = [None, "tenant-a", "tenant-b", "tenant-c"]
    active, started, conversation = [], 0, None
    wrong, follow_ups, warm, hits, used = [], 0, 0, 0, set()
    with OpenAI(base_url=f"{gateway.public}/v1", api_key="unused", max_retries=0) as client:
        model = client.models.list().data[0].id
        for number in range(REQUESTS):
            if len(active) < 8:
                active.append(Conversation(salts[started % 4], tools=started % 3 == 0))
                started += 1
            others = [one for one in active if one is not conversation]
            conversation = rng.choice(active if back_to_back else others)
            add_turn(conversation, rng, run)
            headers, reply, cached = ask(client, model, conversation, rng, run)
            worker, predicted = headers["x-kvatlas-worker"], headers["x-kvatlas-predicted-tokens"]
            if int(predicted) != cached:
                wrong.append((number, int(predicted), cached))
            follow_ups += conversation.turns > 0
            warm += worker == conversation.worker
            hits += cached > 0
            used.add(worker)
            conversation.messages.append({"role": "assistant", "content": reply or ""})
            conversation.worker, conversation.turns = worker, conversation.turns + 1
            if conversation.turns == TURNS:
                active.remove(conversation)

    tokenized = re.findall(r'source="(\w+)"} (\d+)', call(f"{gateway.admin}/metrics").text)
    print(
        f"\n{REQUESTS - len(wrong)} of {REQUESTS} predicted exactly, {hits} of them hits; "
        f"{warm} of {follow_ups} follow-ups warm; tokenized by {dict(tokenized)}"
    )
    assert len(wrong) <= REQUESTS * 0.01, wrong
    assert follow_ups >= REQUESTS * 0.6
    assert warm >= follow_ups * 0.95
    assert hits >= follow_ups * 0.95
    assert len(used) > 1
