"""These tests cover scopes, eviction, tiers, events and bad input."""

import dataclasses
import itertools

import numpy as np
import pytest

from kvatlas import Adapter, Media, Prompt, Scope
from kvatlas.cache import FullAttention, PrefixCache, RecurrentState, SlidingWindow, Tier
from kvatlas.events.model import Cleared, Removed, Stored
from kvatlas.keys.own import scope_digest
from tests.support.device import Device, serve
from tests.support.wire import scope

ADAPTERS = [
    None,
    Adapter(""),
    Adapter("a"),
    *(Adapter("a", version) for version in ("", "1", "2")),
    *(Adapter("a", None, number) for number in (0, 1)),
]
SCOPES = [
    Scope(*each) for each in itertools.product("mn", ADAPTERS, [None, "", "a", "0", "\ud800"])
]


def prompt(first, length=33, owner=None):
    return Prompt(range(first, first + length), scope() if owner is None else owner)


def full_attention(pages, **options):
    """Return a device whose cache has one full attention group."""
    return Device(PrefixCache([FullAttention(16, pages, **options)], events=True))


def test_every_field_of_a_scope_is_varied_here():
    for kind, values in ((Scope, SCOPES), (Adapter, ADAPTERS[1:])):
        for field in dataclasses.fields(kind):
            assert len({getattr(value, field.name) for value in values}) > 1


def test_no_scope_hits_anothers_cache_and_each_hits_its_own():
    cache = PrefixCache([FullAttention(16, 1000), RecurrentState(200)])
    for expected in (0, 32):
        for owner in SCOPES:
            with cache.open(prompt(0, owner=owner)) as lease:
                assert lease.cached_tokens == expected
                while lease.unplanned:
                    lease.commit(lease.plan(64))


def test_a_new_field_of_a_scope_counts_without_a_change_to_the_cache():
    @dataclasses.dataclass(frozen=True)
    class Regional(Scope):
        region: str

    digests = {scope_digest(Regional("m", None, None, region)) for region in ("eu", "us", "eu")}
    assert len(digests) == 2


def test_text_cannot_move_from_one_field_to_the_next():
    assert scope_digest(Scope("ab", None, "c")) != scope_digest(Scope("a", None, "bc"))


@pytest.mark.parametrize(
    "other", [[], [Media("dog", 20, 8)], [Media(b"cat", 20, 8)], [Media("cat", 21, 8)]]
)
def test_a_hit_ends_where_the_media_differ(other):
    device = full_attention(64)
    logo = Media("logo", 2, 4)
    cat = Media("cat", 20, 8)
    serve(device, Prompt(range(60), scope(), [logo, cat]))
    assert serve(device, Prompt(range(60), scope(), [logo, *other]))[0] == 16
    assert serve(device, Prompt(range(60), scope(), [cat, logo]))[0] == 48


def test_eviction_takes_the_tail_of_the_least_recent_prompt():
    device = full_attention(6)
    for first in (0, 100, 0):
        serve(device, prompt(first))
    serve(device, prompt(200))
    assert [device.cache.probe(prompt(first)) for first in (0, 100, 200)] == [32, 16, 32]


def test_a_probe_does_not_count_as_a_use():
    device = full_attention(5)
    serve(device, prompt(0))
    serve(device, prompt(100))
    assert device.cache.probe(prompt(0)) == 32
    serve(device, prompt(200))
    assert [device.cache.probe(prompt(first)) for first in (0, 100)] == [0, 32]


def test_priority_comes_before_recency_and_a_low_priority_hit_does_not_lower_it():
    device = full_attention(5)
    serve(device, prompt(0), priority=80)
    serve(device, prompt(0), priority=0)
    for first in (100, 200, 300):
        serve(device, prompt(first))
    assert [device.cache.probe(prompt(first)) for first in (0, 200, 300)] == [32, 0, 32]


def test_a_state_is_evicted_without_its_pages():
    device = Device(PrefixCache([FullAttention(16, 64), RecurrentState(2)]))
    serve(device, prompt(0, 40))
    serve(device, prompt(100, 40))
    assert device.cache.probe(prompt(0, 40)) == 0
    assert [usage.cached for usage in device.cache.usage()] == [4, 1]


def test_the_host_adds_to_the_device_and_gives_pages_and_states_back():
    groups = [FullAttention(16, 3, host_pages=4), RecurrentState(2, host_slots=2)]
    device = Device(PrefixCache(groups))
    for first in (0, 100, 200):
        serve(device, prompt(first))
    assert [usage.on_host for usage in device.cache.usage()] == [4, 2]
    assert [device.cache.probe(prompt(first)) for first in (0, 100, 200)] == [32, 32, 32]
    assert serve(device, prompt(100))[0] == 32


def test_the_host_keeps_a_higher_priority_against_a_newer_lower_one():
    device = full_attention(3, host_pages=2)
    serve(device, prompt(0), priority=80)
    for first in (100, 200, 300):
        serve(device, prompt(first))
    assert [device.cache.probe(prompt(first)) for first in (0, 200)] == [32, 0]


def test_events_report_a_store_a_move_and_a_removal_under_the_real_scope():
    device = full_attention(3, host_pages=2)
    owner = Scope("m", Adapter("a", "v1", 7), "salt")
    serve(device, prompt(0, owner=owner))
    [stored] = device.cache.take_events()
    assert (stored.scope, stored.parent, stored.tokens) == (owner, None, bytes(prompt(0, 32)))
    serve(device, prompt(100))
    serve(device, prompt(200))
    first_label = stored.labels[:8]
    events = [event for event in device.cache.take_events() if first_label in event.labels]
    assert [(type(event), event.tier) for event in events] == [
        (Stored, Tier.HOST),
        (Removed, Tier.DEVICE),
        (Removed, Tier.HOST),
    ]
    assert events[0].scope == owner


def test_clearing_waits_for_open_leases():
    device = full_attention(8)
    serve(device, prompt(0))
    with device.cache.open(prompt(0)):
        assert not device.cache.clear()
        assert device.cache.probe(prompt(0)) == 32
    assert device.cache.clear()
    assert device.cache.probe(prompt(0)) == 0
    assert device.cache.take_events()[-1] == Cleared()


def test_the_integrity_check_notices_a_leak():
    cache = PrefixCache([FullAttention(16, 8)])
    cache._state.groups[0].allocate(1)
    with pytest.raises(AssertionError, match="pins"):
        cache.check()


def test_the_unit_defaults_to_what_divides_every_block():
    assert PrefixCache([FullAttention(48, 1), SlidingWindow(8, 32, 1)]).match_unit == 16
    assert PrefixCache([FullAttention(np.int64(1536), 1), RecurrentState(1)]).match_unit == 1536


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: PrefixCache([FullAttention(1536, 4)], 100), ValueError, "100 does not divide"),
        (lambda: PrefixCache([FullAttention(16, 4)], 0), ValueError, "match_unit must be from 1"),
        (lambda: PrefixCache([]), ValueError, "at least one"),
        (lambda: PrefixCache(FullAttention(16, 4)), TypeError, "a list of layer groups"),
        (lambda: PrefixCache(["full"]), TypeError, "not str"),
        (lambda: FullAttention(16, 0), ValueError, "pages must be from 1"),
        (lambda: FullAttention(16, 10**12), ValueError, "pages must be from 1"),
        (lambda: FullAttention(16.0, 4), TypeError, "block_size must be an integer"),
        (lambda: SlidingWindow(8, 16, 4, sinks=-1), ValueError, "sinks"),
        (lambda: RecurrentState(True), TypeError, "slots must be an integer"),
        (lambda: full_attention(4).cache.open([1, 2]), TypeError, "expected Prompt"),
        (lambda: full_attention(4).cache.probe([1, 2]), TypeError, "expected Prompt"),
        (
            lambda: full_attention(4).cache.open(prompt(0), priority=101),
            ValueError,
            "from 0 to 100",
        ),
        (lambda: PrefixCache([RecurrentState(1)]).take_events(), ValueError, "events=True"),
    ],
)
def test_bad_arguments_are_named(make, error, message):
    with pytest.raises(error, match=message):
        make()
