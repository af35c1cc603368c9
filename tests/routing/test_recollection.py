from kvatlas import Prompt
from kvatlas.routing import recollection
from kvatlas.routing.recollection import LIFETIME_SECONDS, Recollection
from tests.support.wire import scope


def prompt(first, length=512, salt=None):
    return Prompt(range(first, first + length), scope(salt=salt))


def test_a_hint_is_for_its_worker_and_scope_and_expires():
    hints = Recollection()
    hints.served("a", prompt(0), 0, now=0)
    hints.served("b", prompt(0, 64), 0, now=10)
    assert hints.tokens(prompt(0, 600), 20) == {"a": 512, "b": 64}
    assert hints.tokens(prompt(0, salt="x"), 20) == {"a": 0, "b": 0}
    assert hints.tokens(prompt(0), LIFETIME_SECONDS + 1) == {"b": 64}
    hints.forget("b")
    assert hints.tokens(prompt(0), 20) == {}


def test_a_reported_miss_drops_the_older_hints_but_not_the_newer():
    hints = Recollection()
    for first in (0, 1000, 2000):
        hints.served("a", prompt(first), 0, now=0)
    hints.served("a", prompt(1000, 600), 0, now=1)
    assert [hints.tokens(prompt(first), 2)["a"] for first in (0, 1000, 2000)] == [0, 512, 512]


def test_hints_are_bounded(monkeypatch):
    monkeypatch.setattr(recollection, "MAX_BLOCKS", 100)
    hints = Recollection()
    for first in range(0, 10_000, 1000):
        hints.served("a", prompt(first), None, now=0)
    assert [hints.tokens(prompt(first), 1)["a"] for first in (6000, 7000, 9000)] == [0, 512, 512]
