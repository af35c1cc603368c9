"""An exact index of the prefix KV caches of an LLM serving fleet."""

from kvatlas.index import Index, Match
from kvatlas.scope import Adapter, Media, Prompt, Scope

__all__ = ["Adapter", "Index", "Match", "Media", "Prompt", "Scope"]
