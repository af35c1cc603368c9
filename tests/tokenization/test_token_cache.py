"""Reused tokens against those of the whole text, under tokenizers of each usual kind."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvatlas.api.inputs import ChatInput
from kvatlas.tokenization import token_cache as turns
from kvatlas.tokenization.template import ChatTemplate
from kvatlas.tokenization.tokenizer import load_tokenizer
from tests.support.tokenizer import write_tokenizer

TEMPLATE = ChatTemplate("{% for m in messages %}<s>{{ m.role[0] }} {{ m.content }}{% endfor %}<s>a")
PIECES = st.lists(st.sampled_from(["a", "b", " ", "  ", "\n", "<s>", "<", "s>", "e\u0301", "A"]))
METASPACE = {"type": "Metaspace", "replacement": "_", "split": True}
KINDS = {
    "plain": {},
    "first word": {"pre_tokenizer": {**METASPACE, "prepend_scheme": "first"}},
    "every piece": {"pre_tokenizer": {**METASPACE, "prepend_scheme": "always"}},
    "normalized": {
        "normalizer": {
            "type": "Sequence",
            "normalizers": [{"type": "NFC"}, {"type": "Prepend", "prepend": "_"}],
        }
    },
    "lengthened": {"more": "<s>u"},
    "eats what follows": {"flags": {"rstrip": True}},
}
UNSAFE = {
    "eats what precedes": {"flags": {"lstrip": True}},
    "whole words": {"flags": {"single_word": True}},
    "overlapped": {"more": "b<"},
    "contained": {"more": "a<s>u"},
}


def build(folder, flags=(), more=None, **parts):
    path = write_tokenizer(folder) / "tokenizer.json"
    definition = json.loads(path.read_text()) | parts
    merges = [["a", "b"], [" ", " "], ["_", "a"], ["a", " "], ["b", "<"]]
    definition["model"]["merges"] = merges
    definition["model"]["vocab"] |= {a + b: 130 + n for n, (a, b) in enumerate(merges)}
    added = definition["added_tokens"]
    added[0].update(flags)
    added += [
        {**added[0], "id": definition["model"]["vocab"].get(more, 135), "content": more}
    ] * bool(more)
    path.write_text(json.dumps(definition))
    return load_tokenizer(str(folder), TEMPLATE)


def chat(texts):
    messages = [{"role": ["user", "assistant"][n % 2], "content": t} for n, t in enumerate(texts)]
    return ChatInput(messages, None, True, {}, False, True, False, None)


@pytest.fixture(autouse=True)
def _short_texts_count(monkeypatch):
    monkeypatch.setattr(turns, "LEAST_LENGTH", 1)
    monkeypatch.setattr(turns, "_KEY_LENGTH", 1)  # so that keys collide


@pytest.mark.parametrize("kind", [*KINDS, *UNSAFE])
def test_reused_tokens_are_those_of_the_whole_text(tmp_path, kind):
    tokenizer = build(tmp_path, **(KINDS | UNSAFE)[kind])
    assert bool(tokenizer._turns) == (kind in KINDS)

    @given(st.lists(PIECES.map("".join), min_size=1, max_size=6))
    def check(texts):
        for end in range(1, len(texts) + 1):
            assert tokenizer.encode(chat(texts[:end]), "owner") == tokenizer.encode(
                chat(texts[:end])
            )

    check()


def test_only_its_owner_gains_from_a_turn_and_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(turns, "MAX_BYTES", 1000)
    encoded = []
    memory = turns.Turns("|", lambda text: encoded.append(text) or text.encode())

    def work(text, owner):
        encoded.clear()
        assert memory.encode(text, owner) == text.encode()
        return len("".join(encoded))

    first = "|" + "a" * 200 + "|"
    assert [work(first, "alice"), work(first + "b|", "bob"), work(first + "b|", "alice")] == [
        202,
        204,
        3,
    ]
    work("|" + "c" * 400 + "|", "bob")
    assert work(first + "b|", "alice") == 204
