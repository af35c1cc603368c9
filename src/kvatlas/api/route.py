"""The description of one API route."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal

from msgspec import Struct

from kvatlas.api.request import MAX_INPUTS, BodyParser, ParsedRequest
from kvatlas.api.stream import StreamFormat


class SampleRequest(Struct, frozen=True, eq=False):
    """A small request with which canaries and the audit test one code path of a route.

    A route's first sample is its plain request. Each further sample covers a variant that engines
    handle in other code, where they could lose the salt.
    """

    name: str
    """The name in the audit's report."""
    build: Callable[[str, str | None], dict[str, Any]]
    """Makes the body, without `model`, from a text and optionally a PNG image in base64.

    The text must come as early in the prompt as it can, and the answer must be short.
    """
    variant: Literal["tool_call", "image", "follow_up", "long_input"] | None = None
    """What the sample adds to the plain request.

    `tool_call` has tools, which the model has called or may call. `follow_up` continues a stored
    response. `long_input` is longer than the model's context, so that the engine splits it.
    """
    takes_images: bool = False
    """The audit may pass different images to `build`, to see that they do not share cache."""


class Route(Struct, frozen=True, kw_only=True, eq=False, dict=True):
    """Everything that kvatlas knows about one route of the inference API.

    Other packages read these fields, and never compare a route's path.
    """

    path: str
    """The path, in which `{id}` stands for the id of a stored response."""
    method: Literal["GET", "POST"] = "POST"
    other_methods: tuple[str, ...] = ()
    """Further methods that some engine takes on this path."""
    kind: Literal["generate", "pool", "utility", "stored"]
    """What the worker does for a request.

    - `generate` prefills a prompt, and generates tokens.
    - `pool` prefills prompts, and returns a vector or a score. Engines choose the data-parallel
      rank for these themselves, and report the hits of all prompts together.
    - `utility` may name a model, but does not run it or touch its cache.
    - `stored` concerns a stored response, so only the worker that holds the response can answer.
    """
    parser: BodyParser | None = None
    """Reads a request's body. It is None for routes that take no JSON."""
    takes_form: bool = False
    """The body is `multipart/form-data`."""
    lora_field: str = "model"
    """The field that selects a LoRA adapter."""
    for_tenants: bool = True
    """Tenants may use the route. If it uses the cache, it must also have samples and pass them."""
    stream: StreamFormat | None = None
    is_chat: bool = False
    """The request is a conversation, and not a plain prompt."""
    takes_batches: bool = False
    """A request to generate may have several prompts."""
    one_token: Mapping[str, Any] | None = None
    """The members that limit a request to one token, for the first leg of a handoff.

    A value of None removes a member, and a mapping edits the object of that name. A route without
    these members gets only the transfers that need no such limit.
    """
    stores_responses: bool = False
    """The worker may store the answer, so the gateway chooses an id that names the worker."""
    samples: tuple[SampleRequest, ...] = ()
    sample_headers: Mapping[str, str] = {}
    """The headers that a server may require on this route."""

    def parse_body(self, body: bytes, max_inputs: int = MAX_INPUTS) -> ParsedRequest:
        """Read a request to this route. Raise BodyError unless the body is a JSON object."""
        if self.parser is None:
            return ParsedRequest(model=None)
        return self.parser(body, max_inputs)

    @property
    def is_open_to_tenants(self) -> bool:
        return self.for_tenants and (bool(self.samples) or not self.uses_cache)

    @property
    def gen_ai_operation(self) -> str:
        """The name of what the route does, by OpenTelemetry's conventions."""
        if self.kind == "pool":
            return "embeddings"
        return "chat" if self.is_chat else "text_completion"

    @functools.cached_property
    def uses_cache(self) -> bool:
        return self.kind in ("generate", "pool")
