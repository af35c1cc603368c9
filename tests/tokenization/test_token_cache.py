"""Cached tokens equal those of the whole text, under tokenizers of each usual kind."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvatlas.api.inputs import ChatInput
from kvatlas.tokenization import token_cache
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
    if more:
        token_id = definition["model"]["vocab"].get(more, 135)
        added.append({**added[0], "id": token_id, "content": more})
    path.write_text(json.dumps(definition))
    return load_tokenizer(str(folder), TEMPLATE)


def chat(texts):
    messages = [{"role": ["user", "assistant"][n % 2], "content": t} for n, t in enumerate(texts)]
    return ChatInput(messages)


@pytest.fixture(autouse=True)
def _short_texts_count(monkeypatch):
    monkeypatch.setattr(token_cache, "MIN_PREFIX_LENGTH", 1)
    monkeypatch.setattr(token_cache, "_KEY_LENGTH", 1)  # This makes keys collide.


@pytest.mark.parametrize("kind", [*KINDS, *UNSAFE])
def test_reused_tokens_are_those_of_the_whole_text(tmp_path, kind):
    tokenizer = build(tmp_path, **(KINDS | UNSAFE)[kind])
    assert (tokenizer._encode_chat.__self__._cache is not None) == (kind in KINDS)

    @given(st.lists(PIECES.map("".join), min_size=1, max_size=6))
    def check(texts):
        for end in range(1, len(texts) + 1):
            assert tokenizer.encode(chat(texts[:end]), "owner") == tokenizer.encode(
                chat(texts[:end])
            )

    check()


def test_a_prefix_is_reused_only_in_its_namespace_and_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(token_cache, "MAX_BYTES", 1000)
    encoded = []
    cache = token_cache.PrefixTokenCache("|", lambda text: encoded.append(text) or text.encode())

    def work(text, namespace):
        """Return the number of characters that had to be encoded."""
        encoded.clear()
        assert cache.encode(text, namespace) == text.encode()
        return len("".join(encoded))

    first = "|" + "a" * 200 + "|"
    assert work(first, "alice") == 202
    assert work(first + "b|", "bob") == 204
    assert work(first + "b|", "alice") == 3
    work("|" + "c" * 400 + "|", "bob")
    assert work(first + "b|", "alice") == 204
