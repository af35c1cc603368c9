"""The settings of `kvatlas worker`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal

from msgspec import Meta, Struct

from kvatlas.engines.vllm_transfers import ConnectorConfig
from kvatlas.events.trtllm_encoder import HashAlgorithm
from kvatlas.feeds.publisher import EventsConfig
from kvatlas.tokenization.template import ChatTemplate
from kvatlas.web.admin_auth import AdminAuth
from kvatlas.worker.memory import CacheSizes


class PoolerConfig(Struct, frozen=True, forbid_unknown_fields=True):
    """The value of `--pooler-config`, which has vLLM's fields."""

    pooling_type: str = "LAST"
    seq_pooling_type: str = "LAST"
    normalize: bool = True
    use_activation: bool = True
    """This is vLLM's newer name for `normalize`."""
    enable_chunked_processing: bool = False
    max_embed_len: Annotated[int, Meta(ge=1)] | None = None

    def __post_init__(self) -> None:
        if {self.pooling_type.upper(), self.seq_pooling_type.upper()} != {"LAST"}:
            raise ValueError("only LAST pooling is supported, since no other can reuse a prefix")


@dataclass(frozen=True, kw_only=True)
class WorkerSettings:
    """Everything that an operator can set on a worker. docs/worker.md describes the flags."""

    model: str
    host: str = "127.0.0.1"
    port: int = 0
    names: Sequence[str] = ()
    """The names under which the model is served. The default is `model`."""
    runner: Literal["auto", "generate", "pooling"] = "auto"
    pooler: PoolerConfig = field(default_factory=PoolerConfig)
    max_model_len: int | None = None
    sizes: CacheSizes = field(default_factory=CacheSizes)
    match_unit: int | None = None
    prefix_caching: bool = True
    max_num_seqs: int = 16
    max_num_batched_tokens: int = 512
    loras: Mapping[str, str] = field(default_factory=dict)
    """The Hugging Face name or the folder of each LoRA adapter, by its served name."""
    chat_template: ChatTemplate | None = None
    events: EventsConfig = field(default_factory=EventsConfig)
    admin_auth: AdminAuth = field(default_factory=AdminAuth)
    """This protects the routes that hand out KV events."""
    trtllm_events: HashAlgorithm | None = None
    """If this is set, the worker queues TensorRT-LLM's events with these hashes, and not vLLM's."""
    transfers: ConnectorConfig | None = None

    @property
    def has_events(self) -> bool:
        return self.events.enabled or self.trtllm_events is not None
