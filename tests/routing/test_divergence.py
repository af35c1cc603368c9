"""Which requests count as one conversation. A false report would waste an operator's time."""

import json
import random

import pytest

from kvatlas.api.fingerprints import MAX_PARTS, fingerprint
from kvatlas.api.request import ParsedRequest
from kvatlas.routing.divergence import history
from kvatlas.routing.divergence.history import ConversationHistory
from kvatlas.scope import Scope


def body_of(script):
    """Make a chat with a message for each word. A capital letter stands for a long text."""
    texts = [word * 50 if word[0].isupper() else word for word in script.split()]
    return {"messages": [{"role": "user", "content": text} for text in texts]}


def add(requests, body, headers=None):
    parsed = ParsedRequest(model="m", session=body.get("prompt_cache_key"))
    parts = fingerprint(json.dumps(body).encode(), parsed, headers or {}, Scope("m", None, None))
    divergence = requests.add(parts, None, parts.text_bytes, None)
    return divergence and (divergence.kind, divergence.part)


def last_of(*scripts, headers=None, **fields):
    requests = ConversationHistory()
    return [add(requests, body_of(script) | fields, headers) for script in scripts][-1]


LONG = "S U", "S U A V", "S U A V B W", "S U A V B W C X"


@pytest.mark.parametrize(
    ("scripts", "kind", "position"),
    [
        (("S hi", "T hi a u"), "changed_start", 0),
        (("S U", "T U"), "changed_start", 0),
        (("S U", "T U A V", "R U A V B W"), "changed_start", 0),
        (("S u a v b w", "S u a x b w"), "edited_message", 3),
        (("S u a v", "S u b v"), "edited_message", 2),
        (("S U A V", "S U A X B W"), "edited_message", 3),
        (("S U", "S U A V", "S U A X"), "edited_message", 3),
        ((*LONG, "S U A Y"), "edited_message", 3),
        ((*LONG, "S V B W C X D Y"), "compacted_history", 1),
        ((*LONG, "S U Summary Y"), "compacted_history", 2),
        ((*LONG, "S Summary X D Y"), "compacted_history", 1),
        ((*LONG, "S Summary C X"), "compacted_history", 1),
        (("S U", "S U A Go B Go C Go D Go", "S Summary C Go D Go E Go"), "compacted_history", 1),
    ],
)
def test_a_change_is_found(scripts, kind, position):
    assert last_of(*scripts) == (kind, f"messages[{position}]")


@pytest.mark.parametrize(
    "scripts",
    [
        pytest.param(LONG, id="follow-ups"),
        pytest.param((*LONG, LONG[-1]), id="a retry"),
        pytest.param((*LONG, "S Y"), id="a new conversation"),
        pytest.param((*LONG, "S U", "S U D Y"), id="a new conversation that opens alike"),
        pytest.param(("S hi", "S hi", "S hi A V", "S hi B W"), id="two that open alike at once"),
        pytest.param(("S U", "S U A V", "S U B W"), id="two samples of one answer"),
        pytest.param(("S hi", "T hi"), id="one greeting to two assistants"),
        pytest.param(("S Q A U", "S Q A V"), id="one example before two questions"),
        pytest.param(("S D Task", "S E Task"), id="one task after two documents"),
        pytest.param(("S hi", "S hi", "S hi A Go", "S hi B Go"), id="and that go on alike"),
        pytest.param(("S U A Go B Go", "S V", "S V C Go"), id="one reply that is repeated"),
        pytest.param(("S U A ok", "S V B ok"), id="one short reply in two conversations"),
        pytest.param(("S U A ok", "S V B ok C W"), id="and one of them goes on"),
    ],
)
def test_an_ordinary_request_has_not_diverged(scripts):
    assert last_of(*scripts) is None


def test_a_summary_alone_is_known_only_by_a_session_header():
    scripts = *LONG, "S Summary"
    assert last_of(*scripts) is None
    assert last_of(*scripts, prompt_cache_key="shared") is None
    assert last_of(*scripts, headers={"x-session-id": "7"}) == ("compacted_history", "messages[1]")


def test_reasoning_within_the_text_is_recognised():
    kind, _ = last_of("S U <think>T</think>A V", "S U A V B W")
    assert kind == "dropped_reasoning"


def test_interleaved_conversations_that_only_grow_never_diverge():
    rng = random.Random(3)
    requests = ConversationHistory()
    scripts = []
    for number in range(3000):
        if len(scripts) < 40:
            # One long task under two system prompts would rightly count as a changed start.
            scripts.append(rng.choice(["S hi", "T hi", "S Task", f"S U{number}", f"T U{number}"]))
            script = scripts[-1]
        else:
            script = scripts.pop(rng.randrange(len(scripts)))
            script += f" A{number} {rng.choice(['ok', 'Continue', f'U{number}'])}"
            scripts += [script] if rng.random() < 0.9 else []
        assert add(requests, body_of(script)) is None, script


def test_memory_is_bounded_and_the_oldest_are_forgotten(monkeypatch):
    monkeypatch.setattr(history, "MAX_PARTS", 20)
    requests = ConversationHistory()
    for number in range(100):
        add(requests, body_of(f"S U{number}"))
    assert len(requests._by_key) == 10
    assert len(requests._by_anchor) <= 20
    assert add(requests, body_of("T U0")) is None
    assert add(requests, body_of("T U99")) is not None


def test_a_conversation_beyond_the_limit_of_parts_is_not_compared():
    script = " ".join(f"m{number}" for number in range(MAX_PARTS))
    assert last_of(script, f"{script} a b", f"{script} a b c d") is None
