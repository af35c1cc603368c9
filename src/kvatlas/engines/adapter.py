"""The description of an engine: everything in which vLLM, SGLang and the others differ."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, NamedTuple, TypeVar
from urllib.parse import urlsplit

import msgspec
from msgspec import Meta, Struct

from kvatlas.engines.prompts.rules import PromptRules
from kvatlas.engines.transfers import HandoffProtocol, PullProtocol, TransferSetup
from kvatlas.events.vllm import VllmDecoder

GUESSED_BLOCK_SIZE = 16
"""The block size assumed until an engine states its own, or its first stored block shows it."""

BlockSize = Annotated[int, Meta(ge=1, le=1 << 20)]
RankCount = Annotated[int, Meta(ge=1, le=1024)]

_T = TypeVar("_T")


class CacheRules(Struct, frozen=True, kw_only=True):
    """How an engine's prefix cache and its KV events behave, as far as the index must know."""

    partial_blocks: bool = False
    """Hybrid models publish the tail of a prompt without the tokens that come before it."""
    short_blocks: bool = False
    """The last block of a sequence is published even if it is not full."""
    counts_copies: bool = True
    """Each removal undoes one store of a block. Otherwise one removal undoes all of its stores."""
    only_windows: bool = False
    """Every layer group is an attention window, and publishes all its blocks with their tokens."""
    scoped_offloads: bool = False
    """Stores on the slower tiers state their scope."""
    loads_after_device: bool = False
    """The engine finds its hit on the device first, and then lets slower tiers continue it."""
    adapter_versions: bool = False
    """Several versions of a LoRA adapter can be served at once, so a new one replaces no other."""
    scope_only_in_hashes: bool = False
    """Events may omit the salt or adapter, so a hit is confirmed with TensorRT-LLM's block hash."""
    compares_whole_scope: bool = False
    """The cache separates some prompts that share index keys, so hits are confirmed by label."""
    ranks_share_stream: bool = False
    """One event stream carries the events of all data-parallel ranks."""
    wide_media_tokens: bool = False
    """The token ids that stand for an image may need more than 32 bits."""


class HitCounter(NamedTuple):
    """A Prometheus counter, and the tokens that one unit of it stands for."""

    name: str
    queried_tokens: int = 0
    hit_tokens: int = 0


class MetricNames(Struct, frozen=True, kw_only=True):
    """Where an engine's Prometheus metrics are, and what the useful ones are called."""

    path: str = "/metrics"
    request_gauges: tuple[str, ...]
    """The gauges that add up to the engine's running and waiting requests."""
    waiting_gauges: tuple[str, ...] = ()
    """Those of the request gauges that count the requests in the engine's own queue."""
    rank_label: str | None = None
    """The label that gives a sample's data-parallel rank."""
    progress_metrics: tuple[str, ...] = ()
    """Counters and gauges that change while the engine computes.

    Token counters may stand still until a prefill ends, whereas the KV usage grows with each chunk.
    """
    awake_gauge: tuple[str, str, str] | None = None
    """The name, a label and its value, of the gauge that is 0 while the engine sleeps."""
    fetched_tokens: tuple[str, str, str] | None = None
    """The name, a label and its value, of the counter of tokens that came from other workers."""
    expired_leases: str | None = None
    """The counter of handoffs whose blocks a prefiller gave up before a decoder had read them."""
    hit_counters: tuple[HitCounter, ...]
    counts_blocks: bool = False
    """The hit counters count whole blocks, so they do not rise by a prompt's exact length."""


class SetupFlags(Struct, frozen=True, kw_only=True):
    """The advice that messages give an operator whose engine lacks a feature."""

    events: str
    """The option that makes the engine publish KV events. It follows "start it with"."""
    caching: str
    """The instruction that turns prefix caching on."""
    usage: str | None = None
    """The flag that puts `cached_tokens` into answers, if the engine needs one."""
    replay: str | None = None
    """The instruction that makes the engine replay lost events, if it can."""
    render: str | None = None
    """The flag that opens the routes that render a request to tokens, if the engine has them."""


class EventSource(NamedTuple):
    """Where one data-parallel rank publishes its KV events."""

    rank: int
    endpoint: str
    """A ZMQ address, or a URL to poll."""
    listens: bool = True
    """The engine is sure to have bound the address. Otherwise it may connect to it."""
    replay: str | None = None
    """The ZMQ address that replays recent batches."""
    recover: str | None = None
    """The URL of a `/kv_recover` route."""


class EngineInfo(Struct, frozen=True, kw_only=True):
    """What one running server has said about its cache and its events."""

    sources: Sequence[EventSource] = ()
    block_size: int = GUESSED_BLOCK_SIZE
    match_unit: int | None = None
    cache_tokens: int | None = None
    """The size of each rank's device cache, or None if the server has not stated it."""
    ranks: int | None = None
    """The number of data-parallel ranks, or None if the server has not stated it."""
    tokenizer: str | None = None
    """The name or folder of the tokenizer, if the server states it apart from the model's."""
    template_file: str | None = None
    """The path of the Jinja template that replaces the model's own, if the server states one."""
    omits_zero_hits: bool = False
    """Answers carry `cached_tokens` unless it is 0, so a missing count means a miss."""
    transfers: TransferSetup = TransferSetup()


class ServerPages(Struct, frozen=True):
    """The bodies that a server returned for an engine's `discovery_paths`."""

    base_url: str
    bodies: Mapping[str, bytes]
    """The bodies by path. A path that did not answer 200 is left out."""

    @property
    def host(self) -> str:
        """The server's host, in the form that a ZMQ address takes."""
        host = urlsplit(self.base_url).hostname or ""
        return f"[{host}]" if ":" in host else host

    def json(self, path: str, shape: type[_T]) -> _T | None:
        """Decode a page. Return None if it is missing, or if the server means something else."""
        try:
            return msgspec.json.decode(self.bodies.get(path, b""), type=shape)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return None


def _plain_lora_name(base_model: str, lora: str) -> str:
    return lora


class EngineAdapter(Struct, frozen=True, kw_only=True, eq=False):
    """Everything that kvatlas knows about one kind of engine.

    Other packages read these fields, and never compare an engine's name.
    """

    name: str
    """The name that users give in `engine=` and `--engine`."""
    owned_by: str | None
    """The `owned_by` field in `/v1/models` that identifies the engine, if there is one."""

    decoder: Callable[[str], VllmDecoder]
    """Makes the decoder for one worker's KV events, given the name of the worker's model."""
    split_polled_events: Callable[[bytes], Iterator[list[bytes]]] | None = None
    """Splits a polled answer into messages. It is None unless events can be polled over HTTP."""
    cache_rules: CacheRules
    prompt_rules: PromptRules
    metrics: MetricNames

    discovery_paths: tuple[str, ...]
    """The routes that are fetched with GET for `recognizes` and `describe`."""
    former_paths: Mapping[str, str] = {}
    """For some discovery paths, the path under which older versions serve the same page."""
    further_paths: Callable[[ServerPages], tuple[str, ...]] = lambda pages: ()
    """Gives the routes that `describe` also needs, depending on what the first pages say."""
    recognizes: Callable[[ServerPages], bool]
    """Tells whether a server is this engine, where `owned_by` has not settled that."""
    describe: Callable[[ServerPages], EngineInfo]

    lora_model_name: Callable[[str, str], str] = _plain_lora_name
    """Gives the `model` that selects a LoRA adapter, from the base model's name and its own."""
    sums_batch_hits: bool = False
    """For several prompts the engine reports the sum of their hits, and not the last one's."""
    embedder_dies_of_generation: bool = False
    """A server that embeds takes a request to generate, and then exits."""
    ready_path: str = "/health"
    """The cheap check for each poll. If it is not `/health`, that is called only on suspicion."""
    handoff: HandoffProtocol | None = None
    pull: PullProtocol | None = None
    """These two are None if kvatlas does not support that kind of transfer for the engine."""
    setup_flags: SetupFlags
