"""A simulated engine, network and clock, for the index's recovery."""

import itertools
import json
import random
from array import array
from collections import Counter, deque

import msgspec

from kvatlas import Index, LocalIndexer, Media, Prompt, cache_salt_extra_hash
from kvatlas.events.model import MalformedError
from kvatlas.index.journal.journal import StreamJournal
from kvatlas.index.recovery.readers import RecoverReader
from kvatlas.index.recovery.sources import RecoverySourceKind
from tests.support.wire import BLOCK, CLEARED, removed, scope, stored

SCOPES = [scope(), scope(salt="x"), scope(adapter="x"), scope(adapter="x", salt="y")]
# A block is one repeated token, with or without an image.
PATHS = [
    (owner, blocks)
    for owner in SCOPES
    for blocks in (
        ((0, None), (1, None), (2, None), (3, None)),
        ((0, None), (1, "cat"), (2, None)),
        ((0, "cat"), (1, None)),
    )
]
PROMPTS = [
    Prompt(
        [token for token, _ in blocks for _ in range(BLOCK)],
        owner,
        [Media(image, n * BLOCK, BLOCK) for n, (_, image) in enumerate(blocks) if image],
    )
    for owner, blocks in PATHS
]
LABELS = {}
CHAINS = [
    [LABELS.setdefault((owner, blocks[: n + 1]), len(LABELS) + 1) for n in range(len(blocks))]
    for owner, blocks in PATHS
]
TICK = 0.25


class Engine:
    """With `embedded`, it keeps a LocalIndexer, and sends one event to a message."""

    def __init__(self, rng, buffer_steps, embedded):
        self.rng, self.buffer_steps, self.embedded = rng, buffer_steps, embedded
        self.clock = itertools.count(1)
        self.restart()

    def restart(self):
        self.seq, self.held = 0, {"GPU": Counter(), "CPU": Counter()}
        # A LocalIndexer never sees a payload, so only labels can tell two of its lives apart.
        offset = 100 * next(self.clock) * self.embedded
        self.chains = [[label + offset for label in chain] for chain in CHAINS]
        self.buffer = deque(maxlen=self.buffer_steps)
        self.journal = LocalIndexer(0, BLOCK, self.rng.choice([2, 1000])) if self.embedded else None

    def truth(self):
        """For each prompt, its blocks on the device, and those continued on the host."""
        found = []
        for chain in self.chains:
            device = len(list(itertools.takewhile(self.held["GPU"].get, chain)))
            found += [
                device,
                device + len(list(itertools.takewhile(self.held["CPU"].get, chain[device:]))),
            ]
        return found

    def step(self):
        count = 1 if self.embedded else self.rng.choice([0, 1, 1, 2, 4])
        payload = [float(next(self.clock)), [self._event() for _ in range(count)], 0]
        frames = [b"", self.seq.to_bytes(8), msgspec.msgpack.encode(payload)]
        self.buffer.append(frames)
        self.seq += 1
        return frames

    def _event(self):
        rng, roll = self.rng, self.rng.random()
        medium = "CPU" if rng.random() < 0.2 else "GPU"
        if roll < 0.01:
            self.held = {"GPU": Counter(), "CPU": Counter()}
            self.journal and self.journal.apply_cleared(self.seq)
            return CLEARED
        if roll < 0.6 and (labels := list(self.held[medium].elements())):
            gone = rng.sample(labels, min(len(labels), rng.randint(1, 3)))
            self.held[medium] -= Counter(gone)
            self.journal and self.journal.apply_removed(self.seq, gone, storage_tier=medium)
            return removed(*gone, medium=medium)
        number = rng.randrange(len(PATHS))
        (owner, blocks), chain = PATHS[number], self.chains[number]
        start = rng.randrange(len(chain))
        start = start if self.held["GPU"][chain[start - 1]] else 0
        end = rng.randint(start + 1, len(chain))
        labels, parent = chain[start:end], chain[start - 1] if start else None
        medium = medium if all(map(self.held["GPU"].get, labels)) else "GPU"
        self.held[medium].update(labels)
        adapter = owner.adapter and owner.adapter.name
        tokens = [token for token, _ in blocks[start:end] for _ in range(BLOCK)]
        names = [(image, n == 0 and owner.salt) for n, (_, image) in enumerate(blocks)][start:end]
        if self.journal:
            extras = [[cache_salt_extra_hash(name) for name in pair if name] for pair in names]
            self.journal.apply_stored(
                self.seq,
                tokens,
                labels,
                parent,
                0,
                adapter,
                block_extras=extras,
                storage_tier=medium,
            )
        if medium == "CPU":
            return stored(labels, [], medium=medium, block_size=0)
        keys = [
            [key for key in (adapter, image and [image, 0], salt) if key] for image, salt in names
        ]
        return stored(labels, tokens, parent, lora_name=adapter, extra_keys=keys)


class Follower:
    """An index, with the driver that a server would give it."""

    def __init__(self, world, sources):
        self.world, self.index = world, Index()
        self.index.add_worker("w", model="m", block_size=BLOCK, sources=sources)
        self.worker = self.index.worker("w")
        self.fetch, self.answer = None, iter(())

    def reports(self):
        hits = (self.index.match(prompt)["w"].ranks.get(0) for prompt in PROMPTS)
        return [n // BLOCK for hit in hits for n in ((hit.device, hit.host) if hit else (0, 0))]

    def copies(self):
        found = {"GPU": Counter(), "CPU": Counter()}
        for run in self.worker.snapshots()[0].runs():
            labels = array("Q", run.labels)
            counts = dict(zip(labels, array("I", run.copies) or [1] * len(labels), strict=True))
            found["CPU" if run.tier else "GPU"].update(counts)
        return found

    def tick(self, flaky):
        """While the network is flaky, an answer comes in parts, between which things happen."""
        stream, self.slow = self.worker.main_stream, flaky
        if (fetch := stream.poll(self.world.now) or stream.background_fetch) is not self.fetch:
            ask = fetch and (
                self._replay if fetch.source is RecoverySourceKind.REPLAY else self._recover
            )
            self.fetch, self.answer = fetch, ask(fetch, flaky) if fetch else iter(())
        next(self.answer, None)

    def _replay(self, fetch, flaky):
        rng, stream = self.world.rng, self.worker.main_stream
        for frames in [
            f for f in self.world.engine.buffer if int.from_bytes(f[1]) >= (fetch.start or 0)
        ]:
            if self.slow and rng.random() < 0.1:
                yield
            if not flaky or not fetch.answering or rng.random() > 0.05:
                stream.on_replayed_batch(fetch, self.worker.decode_replayed(frames))
            elif rng.random() < 0.5 or frames is self.world.engine.buffer[-1]:
                return  # it goes silent
        stream.on_replay_end(fetch)

    def _recover(self, fetch, flaky):
        rng, reader = self.world.rng, RecoverReader(self.worker, fetch)
        text, size = self.world.recover(fetch.start), rng.choice([61, 1000, 1 << 20])
        if flaky and rng.random() < 0.2:
            text = text[: rng.randrange(len(text))]
        try:
            for start in range(0, len(text), size):
                if self.slow and rng.random() < 0.05:
                    yield
                reader.feed(text[start : start + size])
            reader.feed(b"")
        except MalformedError as error:
            self.worker.main_stream.on_fetch_failed(fetch, str(error))


SETUPS = {
    "replay": [RecoverySourceKind.REPLAY],
    "relay": [RecoverySourceKind.RECOVER],
    "short replay and relay": [RecoverySourceKind.REPLAY, RecoverySourceKind.RECOVER],
    "LocalIndexer": [RecoverySourceKind.RECOVER],
    "short replay": [RecoverySourceKind.REPLAY],
    "nothing": [],
}
CANNOT_HEAL = {"short replay", "nothing"}
FAULTS = [
    "drop",
    "duplicate",
    "delay",
    "truncate",
    "disconnect",
    "restart",
    "silent restart",
    "redeploy",
]


class World:
    def __init__(self, setup, seed):
        self.setup, self.rng, self.now = setup, random.Random(seed), 1.0
        steps = 4 if setup.startswith("short") else None
        self.engine = Engine(self.rng, steps, embedded=setup == "LocalIndexer")
        self.follower = Follower(self, SETUPS[setup])
        self.states = []  # the engine's, from the newest batch that the follower has been shown
        self._start_relay()

    def recover(self, start):
        if self.engine.journal:
            text = json.loads(self.engine.journal.get_events_json(start))
            for body in text.values():  # as the wheel would write it
                for ours in ("view", "watermark", "salt_scheme"):
                    body.pop(ours, None)
            return json.dumps(text).encode()
        return b"".join(self.journal.recover(start, None))

    def suffer(self):
        """One fault, with some traffic around it. Returns its name."""
        rng, fault = self.rng, self.rng.choice(FAULTS)
        if self.engine.seq > 60:
            fault = "restart"
        getattr(self, f"_{fault.replace(' ', '_')}")()
        for _ in range(rng.choice([0, 0, 1, 3])):
            self._deliver(self._step())
            if rng.random() < 0.5:
                self._tick(flaky=True)
        return fault

    def heal(self):
        """Five seconds without faults, and mostly without traffic."""
        busy = self.rng.random() < 0.3
        for _ in range(int(5 / TICK)):
            if busy and self.rng.random() < 0.3:
                self._deliver(self._step())
            self._tick(flaky=False)
        if self.setup not in CANNOT_HEAL:
            assert self.follower.reports() == self.engine.truth(), self.follower.worker.status()
            assert self.follower.worker.main_stream.rank.partial_reason is None
            assert self.follower.copies() == self.engine.held
        elif SETUPS[self.setup]:
            self.states = [self.engine.truth()]
            self._check()

    def _start_relay(self):
        self.relay = Follower(self, [])
        self.relay.worker.main_stream.start_empty()
        self.journal = StreamJournal(self.relay.worker, self.rng.choice([1, 5, 1000]))

    def _step(self):
        frames = self.engine.step()
        if "relay" in self.setup:
            self.relay.index.feed("w", frames)
        self.states.append(truth := self.engine.truth())
        return frames, truth

    def _deliver(self, message):
        frames, truth = message
        self.follower.index.feed("w", frames)
        del self.states[: next((n for n, state in enumerate(self.states) if state is truth), 0)]
        self._check()

    def _tick(self, flaky):
        self.now += TICK
        self.follower.tick(flaky)
        if flaky:
            self._check()

    def _check(self):
        """What it reports was true at some time since the newest thing that it has been shown."""
        reports = self.follower.reports()
        # A block that is missed on the device may be found on the host instead, which is no more.
        assert not any(reports) or any(
            all(map(int.__le__, reports[::2], state[::2]))
            and (self.setup in CANNOT_HEAL or all(map(int.__le__, reports, state)))
            for state in self.states
        ), self.follower.worker.status()

    def _drop(self):
        for _ in range(self.rng.choice([1, 1, 2, 9])):
            self._step()

    def _duplicate(self):
        messages = [self._step() for _ in range(self.rng.randint(1, 3))]
        for message in [*messages, messages[0]]:
            self._deliver(message)

    def _delay(self):
        late = self._step()
        for _ in range(self.rng.randint(1, 3)):
            self._deliver(self._step())
            if self.rng.random() < 0.3:
                self._tick(flaky=True)
        self._deliver(late)

    def _truncate(self):
        frames, truth = self._step()
        cut = [*frames[:2], frames[2][: self.rng.randrange(len(frames[2]))]]
        self._deliver((cut, truth))

    def _disconnect(self, meanwhile=lambda: None):
        self.follower.index.forget("w", "the connection broke")
        assert not any(self.follower.reports())
        meanwhile()
        for _ in range(self.rng.choice([0, 1, 5, 20])):
            self._step()
            if self.rng.random() < 0.3:
                self._tick(flaky=True)
        self.follower.worker.on_connect()

    def _new_life(self):
        self.engine.restart()
        self._start_relay()
        self.states.append(self.engine.truth())

    def _restart(self):
        self._disconnect(self._new_life)

    def _silent_restart(self):
        """One that breaks no connection, as behind a proxy.

        Nothing could show it if the live stream, or a replay, began just where the follower is.
        """
        stream = self.follower.worker.main_stream
        if (
            self.setup == "short replay"
            or stream.blocked_reason
            or stream.newest_live is None
            or stream.last_seq != stream.newest_live.seq
        ):
            self._restart()
            return
        self._new_life()
        missed = self.rng.choice([0, 0, self.rng.randrange(stream.last_seq + 6)])
        for _ in range(missed + (missed == stream.last_seq + 1)):
            self._step()
        self._deliver(self._step())

    def _redeploy(self):
        self.follower = Follower(self, SETUPS[self.setup])
        if self.setup == "relay" and self.rng.random() < 0.5:  # and the relay, which replays
            self.relay = Follower(self, [RecoverySourceKind.REPLAY])
            self.journal = StreamJournal(self.relay.worker, 5)
            self._tick(flaky=True)
            self.relay.tick(flaky=False)


def simulate(setup, seed, faults):
    """Faults come alone or in bursts. Returns how many of each there were."""
    world, counts = World(setup, seed), Counter()
    while counts.total() < faults:
        counts.update(world.suffer() for _ in range(world.rng.choice([1, 1, 1, 2, 4])))
        world.heal()
    return counts
