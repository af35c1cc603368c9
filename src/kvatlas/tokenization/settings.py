"""Where each model's tokenizer and chat template come from."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from kvatlas.engines.models import ServedModel

if TYPE_CHECKING:  # Jinja is slow to load, and most commands do not need it.
    from kvatlas.tokenization.template import ChatTemplate

ANY_MODEL = ""


class TokenizerSettings(NamedTuple):
    """The values of `--tokenizer` and `--chat-template`, by model name or ANY_MODEL."""

    sources: Mapping[str, str] = {}
    templates: Mapping[str, "ChatTemplate"] = {}

    def source_of(self, model: ServedModel, stated: str | None) -> str | None:
        """Return the name or folder to load from. `stated` is what the engine says of that."""
        return self.sources.get(model.id) or self.sources.get(ANY_MODEL) or stated or model.root

    def template_of(self, model: ServedModel) -> "ChatTemplate | None":
        return self.templates.get(model.id) or self.templates.get(ANY_MODEL)
