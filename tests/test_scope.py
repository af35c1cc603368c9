import dataclasses
import inspect
import pickle
from array import array

import numpy as np
import pytest

from kvatlas import Adapter, Media, Prompt, Scope
from tests.support.wire import PLAIN

IDS = [0, 1, 127, 100, 5, 6, 7, 8, 9]


def test_no_field_of_a_scope_can_be_left_out():
    parameters = inspect.signature(Scope).parameters.values()
    assert [p.name for p in parameters if p.default is p.empty] == ["model", "adapter", "salt"]


def test_values_cannot_change():
    tokens = bytearray(array("I", IDS))
    prompt = Prompt(memoryview(tokens).cast("I"), PLAIN)
    tokens[0] = 9
    assert list(prompt.tokens) == IDS
    assert prompt.tokens.readonly
    for value, name in [(prompt, "scope"), (PLAIN, "salt"), (Adapter("a"), "name")]:
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(value, name, None)


def test_a_salt_stays_out_of_reprs():
    assert "secret" not in repr(Prompt(IDS, Scope("m", None, "secret")))


def test_prompts_compare_hash_and_pickle_by_value():
    prompt = Prompt(IDS, Scope("m", Adapter("a", "v1", 0), "s"), [Media("x", 1, 2)])
    assert {prompt} == {pickle.loads(pickle.dumps(prompt))}
    assert prompt != Prompt(IDS, Scope("m", Adapter("a", "v1", 0), "t"), prompt.media)


@pytest.mark.parametrize(
    "tokens",
    [
        tuple(IDS),
        iter(IDS),
        [np.int64(i) for i in IDS],
        *(array(code, IDS) for code in "bBhHiIlLqQ"),
        np.array(IDS, ">i4"),
        np.array(IDS, np.uint32).repeat(2)[::2],
        np.array(IDS[::-1], np.int64)[::-1],
        memoryview(array("I", [7, *IDS]).tobytes()).cast("I")[1:],
        memoryview(array("I", IDS[::-1]).tobytes()).cast("I")[::-1],
    ],
)
def test_tokens_come_from_any_sequence_or_buffer_of_integers(tokens):
    assert list(Prompt(tokens, PLAIN).tokens) == IDS


def test_the_whole_range_of_token_ids_survives():
    ids = [0, 2**30 - 1, 2**30, 2**31, 2**32 - 1] * 3
    assert list(Prompt(ids, PLAIN).tokens) == ids


@pytest.mark.parametrize(
    ("tokens", "error", "says"),
    [
        ([1, 2, 3, 4, 5, -1, 7, 8], ValueError, "token 5 is not from 0"),
        ([2**64], ValueError, "token 0 is not from 0"),
        ([2**80], ValueError, "token 0 is not from 0"),
        (np.array([1, -1], np.int8), ValueError, "token 1 is not from 0"),
        ([2**32, -1], ValueError, "token 1 is not from 0"),
        (np.zeros((2, 2), np.int32), ValueError, "one dimension"),
        ([1, 2.0], TypeError, "token 1 is a float"),
        ([True], TypeError, "token 0 is a bool"),
        (np.array([1.0]), TypeError, "not an integer"),
        ("text", TypeError, "not text"),
        (None, TypeError, "a list or a buffer"),
    ],
)
def test_bad_tokens_are_named(tokens, error, says):
    with pytest.raises(error, match=says):
        Prompt(tokens, PLAIN)


def test_a_list_that_shrinks_while_it_is_read_is_refused():
    class ClearsTheList:
        def __index__(self):
            tokens.clear()
            return 1

    tokens = [ClearsTheList(), *range(1000, 2000)]
    with pytest.raises(ValueError, match="changed"):
        Prompt(tokens, PLAIN)


@pytest.mark.parametrize(
    ("make", "error", "says"),
    [
        (lambda: Scope("m", "sql", None), TypeError, "an Adapter or None"),
        (lambda: Scope(None, None, None), TypeError, "model must be a string"),
        (lambda: Scope("m", None, b"s"), TypeError, "salt must be a string"),
        (lambda: Adapter(7), TypeError, "name must be a string"),
        (lambda: Prompt(IDS, "m"), TypeError, "a Scope"),
        (lambda: Media("x", -1, 1), ValueError, "offset of 0 or more"),
        (lambda: Media("x", 0, 0), ValueError, "length of 1 or more"),
        (lambda: Prompt(IDS, PLAIN, [("x", 0, 1)]), TypeError, "a Media"),
        (lambda: Prompt(IDS, PLAIN, [Media("x", 8, 2)]), ValueError, "beyond the prompt"),
        (lambda: Prompt(IDS, PLAIN, [Media("x", 0, 9)] * 5), ValueError, "4 times over"),
    ],
)
def test_bad_identities_are_named(make, error, says):
    with pytest.raises(error, match=says):
        make()


def test_pieces_keep_the_scope_and_their_own_media():
    owner = Scope("m", Adapter("a"), "salt")
    whole = Prompt(range(10), owner, [Media("cat", 5, 2)])
    assert whole.pieces(4) == [
        Prompt(range(4), owner),
        Prompt(range(4, 8), owner, [Media("cat", 1, 2)]),
        Prompt([8, 9], owner),
    ]
    with pytest.raises(ValueError, match="cut in two"):
        whole.pieces(6)
