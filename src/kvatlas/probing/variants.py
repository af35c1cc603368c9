"""The variants of request on which isolation is tested: each route's samples, streamed and not."""

import base64
import random
import string
import struct
import zlib
from typing import Any, NamedTuple

from kvatlas.api import ROUTES
from kvatlas.api.route import Route, SampleRequest

Body = dict[str, Any]
_RANDOM = random.SystemRandom()


class ProbeIdentity(NamedTuple):
    """The parts of a probe request that should keep its cache apart from another's."""

    model: str
    salt: str | None = None
    key: int = 0
    """The index of the API key to send."""
    image: str | None = None
    """A PNG in base64, which comes before the text."""


class ProbeVariant(NamedTuple):
    """One kind of request, which takes its own path through an engine's code."""

    name: str
    route: Route
    sample: SampleRequest
    stream: bool = False

    @property
    def title(self) -> str:
        return f"{self.name}, streamed" if self.stream else self.name

    @property
    def pooled(self) -> bool:
        return self.route.kind == "pool"

    @property
    def has_long_input(self) -> bool:
        return self.sample.variant == "long_input"

    @property
    def has_fixed_image(self) -> bool:
        return self.sample.variant == "image"

    @property
    def is_follow_up(self) -> bool:
        return self.sample.variant == "follow_up"

    def body(self, identity: ProbeIdentity, text: str, previous: str | None = None) -> Body:
        """Return a request for `text`. `previous` is the id of the response that it continues."""
        image = identity.image or (_FIXED_IMAGE if self.has_fixed_image else None)
        body = {"model": identity.model, **self.sample.build(text, image)}
        if self.stream:
            body["stream"] = True
            if self.route.stream is not None and self.route.stream.usage_is_optional:
                body["stream_options"] = {"include_usage": True}
        if previous is not None:
            body["previous_response_id"] = previous
        if identity.salt is not None:
            body["cache_salt"] = identity.salt
        return body

    def opening(self, identity: ProbeIdentity) -> Body:
        """Return the turn that a follow-up continues. Every identity gets the same answer to it."""
        body = self._replace(stream=False).body(identity._replace(image=None), "Hello.")
        return {**body, "store": True}


def variants_of(route: Route) -> list[ProbeVariant]:
    """Return a route's variants. The first is its plain, unstreamed request."""
    modes = (False,) if route.stream is None else (False, True)
    return [
        ProbeVariant(sample.name, route, sample, stream)
        for sample in route.samples
        for stream in modes
    ]


def random_text(letters: int) -> str:
    """Return so many random letters, spaced apart so that each takes at least one token."""
    return " ".join(_RANDOM.choices(string.ascii_letters, k=letters))


def random_image() -> str:
    """Return a random PNG of 64 by 64 pixels, in base64."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        checksum = struct.pack(">I", zlib.crc32(kind + data))
        return struct.pack(">I", len(data)) + kind + data + checksum

    header = struct.pack(">IIBBBBB", 64, 64, 8, 2, 0, 0, 0)
    row = b"\0" + _RANDOM.randbytes(24) * 8
    chunks = chunk(b"IHDR", header), chunk(b"IDAT", zlib.compress(row * 64)), chunk(b"IEND", b"")
    return base64.b64encode(b"\x89PNG\r\n\x1a\n" + b"".join(chunks)).decode()


_FIXED_IMAGE = random_image()
VARIANTS = [variant for route in ROUTES.values() for variant in variants_of(route)]
