"""What an operator tells the worker."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal

from msgspec import Meta, Struct

from kvatlas.events.trtllm_encoder import HashAlgorithm
from kvatlas.feeds.publisher import EventsConfig
from kvatlas.tokenization.template import ChatTemplate
from kvatlas.web.admin_auth import AdminAuth
from kvatlas.worker.memory import Sizes


class PoolerConfig(Struct, frozen=True, forbid_unknown_fields=True):
    """vLLM's `--pooler-config`."""

    pooling_type: str = "LAST"
    seq_pooling_type: str = "LAST"
    normalize: bool = True
    use_activation: bool = True
    """vLLM's newer name for `normalize`."""
    enable_chunked_processing: bool = False
    max_embed_len: Annotated[int, Meta(ge=1)] | None = None

    def __post_init__(self) -> None:
        if {self.pooling_type.upper(), self.seq_pooling_type.upper()} != {"LAST"}:
            raise ValueError("only LAST pooling is supported, since no other can reuse a prefix")


@dataclass(frozen=True, kw_only=True)
class WorkerSettings:
    model: str
    host: str = "127.0.0.1"
    port: int = 0
    names: Sequence[str] = ()
    runner: Literal["auto", "generate", "pooling"] = "auto"
    pooler: PoolerConfig = field(default_factory=PoolerConfig)
    max_model_len: int | None = None
    sizes: Sizes = field(default_factory=Sizes)
    match_unit: int | None = None
    prefix_caching: bool = True
    max_running: int = 16
    budget: int = 512
    loras: Mapping[str, str] = field(default_factory=dict)
    """Where each adapter is, by its name."""
    chat_template: ChatTemplate | None = None
    events: EventsConfig = field(default_factory=EventsConfig)
    admin_auth: AdminAuth = field(default_factory=AdminAuth)
    """For the routes that give out its events."""
    trtllm_events: HashAlgorithm | None = None
    """In place of vLLM's."""
