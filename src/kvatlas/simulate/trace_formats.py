"""The formats in which people publish traces. Each is recognised by the fields of its records."""

import itertools
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import Meta, Struct

from kvatlas.routing.admission.limits import Priority
from kvatlas.simulate.requests import SEGMENT_TOKENS, TraceRequest

MAX_LENGTH = 1 << 24
"""The most tokens that a request's input may have, and also its output."""
CHARACTERS_PER_TOKEN = 4
TIME_UNITS = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
"""How many of each unit make a second."""

_FINE_SEGMENT_TOKENS = 16

_Time = Annotated[float, Meta(ge=-1e19, le=1e19)]
_Duration = Annotated[float, Meta(ge=0, le=1e19)]
_Length = Annotated[int, Meta(ge=0, le=MAX_LENGTH)]
_BlockSize = Annotated[int, Meta(ge=1, le=1 << 16)]
_Name = int | str

_UNUSABLE = {
    "conversations": "this is ShareGPT's format, which has conversations but no times",
    "custom_id": "this is an OpenAI batch file, which has request bodies but no times",
    "prefix_tokens": "this is TraceLab's format, which counts tokens but has no hash ids",
}
REMEDY = "send such requests through `kvatlas serve --record-trace FILE` to get a trace"


@dataclass
class TraceState:
    """What the records of one trace have in common."""

    ticks_per_second: float | None
    """The unit of the trace's times, if the user has named one."""
    segment_numbers: dict[Hashable, int] = field(default_factory=dict)
    last_turns: dict[_Name, TraceRequest] = field(default_factory=dict)
    sessions_by_chat: dict[_Name, _Name] = field(default_factory=dict)
    documents: Iterator[int] = field(default_factory=itertools.count)

    def numbered(self, hash_ids: list[Any]) -> list[int]:
        numbers = self.segment_numbers
        return [numbers.setdefault(hash_id, len(numbers)) for hash_id in hash_ids]

    def padded(self, segments: list[int], length: int, segment_tokens: int) -> list[int]:
        """Cut or extend segments to fit a prompt's length. No other prompt has the added ones."""
        count = math.ceil(length / segment_tokens)
        return segments[:count] + self.numbered([object() for _ in range(count - len(segments))])


class TraceRecord(Struct):
    """One JSON object of a trace."""

    format_name: ClassVar[str]
    time_unit: ClassVar[str]

    def requests_in(self, state: TraceState) -> Iterator[TraceRequest]:
        """Yield the record's requests, with their times as the file has them, but in seconds."""
        raise NotImplementedError

    def _seconds(self, ticks: float, state: TraceState) -> float:
        return ticks / (state.ticks_per_second or TIME_UNITS[self.time_unit])


class MooncakeLine(TraceRecord, kw_only=True):
    """A request in Mooncake's format, or in the form in which `serve --record-trace` extends it."""

    format_name = "Mooncake's format"
    time_unit = "ms"

    timestamp: _Time
    input_length: _Length
    output_length: _Length
    hash_ids: list[_Name]
    block_size: _BlockSize = SEGMENT_TOKENS
    fine_hash_ids: list[_Name] | None = None
    fine_block_size: _BlockSize = _FINE_SEGMENT_TOKENS
    session_id: _Name | None = None
    priority: Any = None

    def requests_in(self, state: TraceState) -> Iterator[TraceRequest]:
        hash_ids = self.hash_ids
        size = self.block_size
        if self.fine_hash_ids is not None:
            hash_ids = self.fine_hash_ids
            size = self.fine_block_size
        if len(hash_ids) != math.ceil(self.input_length / size):
            raise ValueError(
                f"input_length {self.input_length} needs one hash id for each {size} tokens or "
                f"part of them, but there are {len(hash_ids)}; `block_size` can state another size"
            )
        priority = str(self.priority).strip().lower()
        request = TraceRequest(
            self._seconds(self.timestamp, state),
            self.input_length,
            self.output_length,
            state.numbered(hash_ids),
            self.session_id,
            size,
            priority=Priority(priority) if priority in list(Priority) else None,
        )
        if self.session_id is not None:
            state.last_turns[self.session_id] = request
        yield request


class _AiperfTurn(MooncakeLine, kw_only=True):
    """A later turn of a session in aiperf's format. A session's first turn is a `MooncakeLine`."""

    format_name = "aiperf's sessions"

    timestamp: _Time = 0
    delay: _Duration

    def requests_in(self, state: TraceState) -> Iterator[TraceRequest]:
        before = None if self.session_id is None else state.last_turns.get(self.session_id)
        [request] = super().requests_in(state)
        pause = self._seconds(self.delay, state)
        arrival = (before or request).arrival + pause
        # A turn that starts like the one before has its whole prompt. Others list what they add.
        if before is not None and request.segments[:1] != before.segments[:1]:
            length = before.input_length + before.output_length + request.input_length
            if length > MAX_LENGTH:
                raise ValueError(f"the session has grown past {MAX_LENGTH:,} tokens")
            kept = before.segments[: before.input_length // request.segment_tokens]
            segments = state.padded(kept, length, request.segment_tokens)
            request = request._replace(input_length=length, segments=segments)
        request = request._replace(arrival=arrival, pause=pause)
        if self.session_id is not None:
            state.last_turns[self.session_id] = request
        yield request


class _BailianLine(MooncakeLine, kw_only=True):
    format_name = "Bailian's format"
    time_unit = "s"

    block_size: _BlockSize = _FINE_SEGMENT_TOKENS
    chat_id: _Name
    parent_chat_id: _Name

    def requests_in(self, state: TraceState) -> Iterator[TraceRequest]:
        session = state.sessions_by_chat.get(self.parent_chat_id, self.chat_id)
        state.sessions_by_chat[self.chat_id] = session
        for request in super().requests_in(state):
            yield request._replace(session=session)


class _LmcacheLine(TraceRecord):
    format_name = f"LMCache's format, at {CHARACTERS_PER_TOKEN} characters a token"
    time_unit = "us"

    timestamp: _Time
    input: Annotated[str, Meta(max_length=MAX_LENGTH * CHARACTERS_PER_TOKEN)]
    output: str | None = None
    session_id: _Name | None = None

    def requests_in(self, state: TraceState) -> Iterator[TraceRequest]:
        step = _FINE_SEGMENT_TOKENS * CHARACTERS_PER_TOKEN
        pieces = [self.input[start : start + step] for start in range(0, len(self.input), step)]
        yield TraceRequest(
            self._seconds(self.timestamp, state),
            math.ceil(len(self.input) / CHARACTERS_PER_TOKEN),
            min(math.ceil(len(self.output or "") / CHARACTERS_PER_TOKEN), MAX_LENGTH),
            state.numbered(pieces),
            self.session_id,
            _FINE_SEGMENT_TOKENS,
        )


class _TesterEntry(Struct):
    """A request, or a subagent that has requests of its own."""

    t: _Time
    input_length: _Length = msgspec.field(name="in", default=0)
    output_length: _Length = msgspec.field(name="out", default=0)
    hash_ids: list[_Name] = []
    think_time: float | None = None
    requests: list["_TesterEntry"] = []


class _TesterSession(TraceRecord):
    format_name = "kv-cache-tester's format"
    time_unit = "s"

    requests: list[_TesterEntry]
    block_size: _BlockSize = 64
    hash_id_scope: str = "local"

    def requests_in(self, state: TraceState) -> Iterator[TraceRequest]:
        document = next(state.documents)
        scope = None if self.hash_id_scope.lower() == "global" else document
        return self._of_agent(self.requests, 0.0, str(document), scope, state)

    def _of_agent(
        self,
        entries: list[_TesterEntry],
        start: float,
        session: str,
        scope: int | None,
        state: TraceState,
    ) -> Iterator[TraceRequest]:
        for number, entry in enumerate(entries):
            arrival = start + self._seconds(entry.t, state)
            yield from self._of_agent(entry.requests, arrival, f"{session}/{number}", scope, state)
            segments = state.numbered([(scope, hash_id) for hash_id in entry.hash_ids])
            has_pause = entry.think_time is not None and 0 <= entry.think_time < math.inf
            yield TraceRequest(
                arrival,
                entry.input_length,
                entry.output_length,
                state.padded(segments, entry.input_length, self.block_size),
                session,
                self.block_size,
                self._seconds(entry.think_time or 0, state) if has_pause else None,
            )


def read_record(fields: dict[str, Any]) -> TraceRecord:
    """Recognise and check one JSON object. Raise ValueError if it is no part of a usable trace."""
    fields = _normalized(fields)
    record_type: type[TraceRecord] = MooncakeLine
    if "hash_ids" in fields:
        if "parent_chat_id" in fields:
            record_type = _BailianLine
        elif "delay" in fields and fields.get("timestamp") is None:
            fields.pop("timestamp", None)
            record_type = _AiperfTurn
    elif isinstance(fields.get("requests"), list):
        record_type = _TesterSession
    elif isinstance(fields.get("input"), str):
        record_type = _LmcacheLine
    else:
        refuse_unusable(fields)
    return msgspec.convert(fields, record_type, strict=False)


def refuse_unusable(names: dict[str, Any] | set[str]) -> None:
    """Raise ValueError if these names of fields are those of a known format that is no trace."""
    for name, reason in _UNUSABLE.items():
        if name in names:
            raise ValueError(f"{reason}; {REMEDY}")


def _normalized(fields: Any) -> Any:
    """Put the names of an object's fields in lower case, and those of its `requests` too."""
    if not isinstance(fields, dict):
        return fields
    fields = {name.strip().lower(): value for name, value in fields.items()}
    if isinstance(fields.get("requests"), list):
        fields["requests"] = [_normalized(entry) for entry in fields["requests"]]
    return fields
