"""This simulates an engine, a faulty network and a clock, to test the index's recovery.

After each step, the simulation checks that the index reports no block that the engine lacked. After
each burst of faults, it checks that the index becomes exact again if its sources allow that.
"""

import itertools
import json
import operator
import random
from array import array
from collections import Counter, deque

import msgspec

from kvatlas import Index, LocalIndexer, Media, Prompt, cache_salt_extra_hash
from kvatlas.events.model import MalformedError
from kvatlas.index.journal.journal import StreamJournal
from kvatlas.index.recovery.readers import RecoverReader
from kvatlas.index.recovery.sources import RecoverySourceKind
from tests.support.wire import BLOCK, CLEARED, extra_keys, removed, scope, stored

SCOPES = [scope(), scope(salt="x"), scope(adapter="x"), scope(adapter="x", salt="y")]
# A path is a scope with a sequence of blocks, and a block is one repeated token with or without an
# image. PROMPTS has the prompt of each path, and CHAINS has its labels.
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
TICK_SECONDS = 0.25


class SimulatedEngine:
    """This engine stores and evicts blocks at random, and publishes vLLM's events for them.

    With `embedded`, it also keeps a LocalIndexer, and sends one event in each message.
    """

    def __init__(self, rng, buffer_steps, embedded):
        self.rng = rng
        self.buffer_steps = buffer_steps
        self.embedded = embedded
        self.clock = itertools.count(1)
        self.restart()

    def restart(self):
        self.seq = 0
        self.cached = {"GPU": Counter(), "CPU": Counter()}
        # A LocalIndexer never sees a payload, so only new labels can show a restart.
        offset = 100 * next(self.clock)
        if not self.embedded:
            offset = 0
        self.chains = [[label + offset for label in chain] for chain in CHAINS]
        self.buffer = deque(maxlen=self.buffer_steps)
        self.journal = LocalIndexer(0, BLOCK, self.rng.choice([2, 1000])) if self.embedded else None

    def expected(self):
        """Return each prompt's leading blocks on the device, and then including the host."""
        counts = []
        for chain in self.chains:
            device = self._leading("GPU", chain)
            counts += [device, device + self._leading("CPU", chain[device:])]
        return counts

    def step(self):
        """Change the cache at random, and return the message that says so."""
        count = 1 if self.embedded else self.rng.choice([0, 1, 1, 2, 4])
        payload = [float(next(self.clock)), [self._event() for _ in range(count)], 0]
        frames = [b"", self.seq.to_bytes(8), msgspec.msgpack.encode(payload)]
        self.buffer.append(frames)
        self.seq += 1
        return frames

    def _leading(self, medium, labels):
        return len(list(itertools.takewhile(self.cached[medium].get, labels)))

    def _event(self):
        roll = self.rng.random()
        medium = "CPU" if self.rng.random() < 0.2 else "GPU"
        if roll < 0.01:
            return self._clear()
        if roll < 0.6 and self.cached[medium].total():
            return self._evict(medium)
        return self._store(medium)

    def _clear(self):
        self.cached = {"GPU": Counter(), "CPU": Counter()}
        if self.journal is not None:
            self.journal.apply_cleared(self.seq)
        return CLEARED

    def _evict(self, medium):
        labels = list(self.cached[medium].elements())
        evicted = self.rng.sample(labels, min(len(labels), self.rng.randint(1, 3)))
        self.cached[medium] -= Counter(evicted)
        if self.journal is not None:
            self.journal.apply_removed(self.seq, evicted, storage_tier=medium)
        return removed(*evicted, medium=medium)

    def _store(self, medium):
        number = self.rng.randrange(len(PATHS))
        owner, blocks = PATHS[number]
        chain = self.chains[number]
        start = self.rng.randrange(len(chain))
        if not self.cached["GPU"][chain[start - 1]]:
            start = 0
        end = self.rng.randint(start + 1, len(chain))
        labels = chain[start:end]
        parent = chain[start - 1] if start else None
        if not all(map(self.cached["GPU"].get, labels)):
            medium = "GPU"  # Only blocks that are on the device can be offloaded.
        self.cached[medium].update(labels)

        adapter = None if owner.adapter is None else owner.adapter.name
        tokens = [token for token, _ in blocks[start:end] for _ in range(BLOCK)]
        images_and_salts = [
            (blocks[n][1], owner.salt if n == 0 else None) for n in range(start, end)
        ]
        if self.journal is not None:
            extras = [
                [cache_salt_extra_hash(name) for name in pair if name] for pair in images_and_salts
            ]
            self.journal.apply_stored(
                self.seq,
                tokens,
                labels,
                parent,
                lora_name=adapter,
                block_extras=extras,
                storage_tier=medium,
            )
        if medium == "CPU":
            return stored(labels, [], medium=medium, block_size=0)
        keys = [extra_keys(adapter, image, salt) for image, salt in images_and_salts]
        return stored(labels, tokens, parent, lora_name=adapter, extra_keys=keys)


class DrivenIndex:
    """This is an index of one worker, with a driver that fetches as a server's driver would."""

    def __init__(self, simulation, sources):
        self.simulation = simulation
        self.index = Index()
        self.index.add_worker("w", model="m", block_size=BLOCK, sources=sources)
        self.worker = self.index.worker("w")
        self.fetch = None
        self.answer_steps = iter(())

    def reported(self):
        """Return what the index reports, in the form of `SimulatedEngine.expected`."""
        counts = []
        for prompt in PROMPTS:
            hit = self.index.match(prompt)["w"].ranks.get(0)
            counts += [0, 0] if hit is None else [hit.device // BLOCK, hit.host // BLOCK]
        return counts

    def copies(self):
        """Return how many copies of each block the index has, by medium and label."""
        found = {"GPU": Counter(), "CPU": Counter()}
        for run in self.worker.snapshots()[0].runs():
            labels = array("Q", run.labels)
            counts = dict(zip(labels, array("I", run.copies) or [1] * len(labels), strict=True))
            found["CPU" if run.tier else "GPU"].update(counts)
        return found

    def tick(self, flaky):
        """Poll the stream, and advance the answer to its fetch.

        While the network is flaky, an answer pauses between its parts, and goes on at a later tick.
        """
        stream = self.worker.main_stream
        self.slow = flaky
        fetch = stream.poll(self.simulation.now) or stream.background_fetch
        if fetch is not self.fetch:
            self.fetch = fetch
            if fetch is None:
                self.answer_steps = iter(())
            elif fetch.source is RecoverySourceKind.REPLAY:
                self.answer_steps = self._replay(fetch, flaky)
            else:
                self.answer_steps = self._recover(fetch, flaky)
        next(self.answer_steps, None)

    def _replay(self, fetch, flaky):
        rng = self.simulation.rng
        stream = self.worker.main_stream
        start = fetch.start or 0
        buffered = self.simulation.engine.buffer
        for frames in [frames for frames in buffered if int.from_bytes(frames[1]) >= start]:
            if self.slow and rng.random() < 0.1:
                yield
            if not flaky or not fetch.answering or rng.random() > 0.05:
                stream.on_replayed_batch(fetch, self.worker.decode_replayed(frames))
            elif rng.random() < 0.5 or frames is self.simulation.engine.buffer[-1]:
                return  # The replay socket falls silent. Otherwise it has only dropped one batch.
        stream.on_replay_end(fetch)

    def _recover(self, fetch, flaky):
        rng = self.simulation.rng
        reader = RecoverReader(self.worker, fetch)
        text = self.simulation.recover(fetch.start)
        size = rng.choice([61, 1000, 1 << 20])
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


class FaultSimulation:
    """This connects an engine to an index through a network that has faults."""

    def __init__(self, setup, seed):
        self.setup = setup
        self.rng = random.Random(seed)
        self.now = 1.0
        steps = 4 if setup.startswith("short") else None
        self.engine = SimulatedEngine(self.rng, steps, embedded=setup == "LocalIndexer")
        self.client = DrivenIndex(self, SETUPS[setup])
        # These are the engine's states, from the newest batch that the client has received on.
        self.states = []
        self._start_relay()

    def recover(self, start):
        """Return the body of `/kv_recover`, from the engine's own journal or the relay's."""
        if self.engine.journal:
            text = json.loads(self.engine.journal.get_events_json(start))
            for body in text.values():  # DeepInfra's wheel does not write these fields.
                for name in ("view", "watermark", "salt_scheme"):
                    body.pop(name, None)
            return json.dumps(text).encode()
        return b"".join(self.journal.recover(start, None))

    def inject_fault(self):
        """Cause one fault with some traffic after it, and return the fault's name."""
        rng = self.rng
        fault = self.rng.choice(FAULTS)
        if self.engine.seq > 60:
            fault = "restart"
        getattr(self, f"_{fault.replace(' ', '_')}")()
        for _ in range(rng.choice([0, 0, 1, 3])):
            self._deliver(self._step())
            if rng.random() < 0.5:
                self._tick(flaky=True)
        return fault

    def heal(self):
        """Run five seconds without faults, mostly without traffic, and check the recovery."""
        busy = self.rng.random() < 0.3
        for _ in range(int(5 / TICK_SECONDS)):
            if busy and self.rng.random() < 0.3:
                self._deliver(self._step())
            self._tick(flaky=False)
        if self.setup not in CANNOT_HEAL:
            assert self.client.reported() == self.engine.expected(), self.client.worker.status()
            assert self.client.worker.main_stream.rank.partial_reason is None
            assert self.client.copies() == self.engine.cached
        elif SETUPS[self.setup]:
            self.states = [self.engine.expected()]
            self._check()

    def _start_relay(self):
        self.relay = DrivenIndex(self, [])
        self.relay.worker.main_stream.start_empty()
        self.journal = StreamJournal(self.relay.worker, self.rng.choice([1, 5, 1000]))

    def _step(self):
        frames = self.engine.step()
        if "relay" in self.setup:
            self.relay.index.feed("w", frames)
        expected = self.engine.expected()
        self.states.append(expected)
        return frames, expected

    def _deliver(self, message):
        frames, expected = message
        self.client.index.feed("w", frames)
        del self.states[: next((n for n, state in enumerate(self.states) if state is expected), 0)]
        self._check()

    def _tick(self, flaky):
        self.now += TICK_SECONDS
        self.client.tick(flaky)
        if flaky:
            self._check()

    def _check(self):
        """Check that the index reports only blocks that the engine has had since the last batch."""
        reported = self.client.reported()
        if any(reported):
            explained = any(self._is_within(reported, state) for state in self.states)
            assert explained, self.client.worker.status()

    def _is_within(self, reported, state):
        if self.setup in CANNOT_HEAL:
            # A block that the index misses on the device may be found on the host instead. That is
            # no over-report, so only the counts on the device are compared.
            return all(map(operator.le, reported[::2], state[::2]))
        return all(map(operator.le, reported, state))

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
        frames, expected = self._step()
        cut = [*frames[:2], frames[2][: self.rng.randrange(len(frames[2]))]]
        self._deliver((cut, expected))

    def _disconnect(self, meanwhile=lambda: None):
        self.client.index.forget("w", "the connection broke")
        assert not any(self.client.reported())
        meanwhile()
        for _ in range(self.rng.choice([0, 1, 5, 20])):
            self._step()
            if self.rng.random() < 0.3:
                self._tick(flaky=True)
        self.client.worker.on_connect()

    def _restart_engine(self):
        self.engine.restart()
        self._start_relay()
        self.states.append(self.engine.expected())

    def _restart(self):
        self._disconnect(self._restart_engine)

    def _silent_restart(self):
        """Restart the engine without breaking the connection, as happens behind a proxy.

        Nothing could show such a restart if the live stream or a replay resumed with exactly the
        batch that the client expects, so those cases are avoided.
        """
        stream = self.client.worker.main_stream
        if (
            self.setup == "short replay"
            or stream.blocked_reason
            or stream.newest_live is None
            or stream.last_seq != stream.newest_live.seq
        ):
            self._restart()
            return
        self._restart_engine()
        missed = self.rng.choice([0, 0, self.rng.randrange(stream.last_seq + 6)])
        if missed == stream.last_seq + 1:
            missed += 1
        for _ in range(missed):
            self._step()
        self._deliver(self._step())

    def _redeploy(self):
        self.client = DrivenIndex(self, SETUPS[self.setup])
        if self.setup == "relay" and self.rng.random() < 0.5:
            # The relay is redeployed too, and recovers from the engine's replay.
            self.relay = DrivenIndex(self, [RecoverySourceKind.REPLAY])
            self.journal = StreamJournal(self.relay.worker, 5)
            self._tick(flaky=True)
            self.relay.tick(flaky=False)


def simulate(setup, seed, faults):
    """Cause at least `faults` faults, alone or in bursts, and return the count of each kind."""
    simulation = FaultSimulation(setup, seed)
    counts = Counter()
    while counts.total() < faults:
        counts.update(
            simulation.inject_fault() for _ in range(simulation.rng.choice([1, 1, 1, 2, 4]))
        )
        simulation.heal()
    return counts
