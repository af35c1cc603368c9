"""Reading the chat template that a server says it was started with."""

import logging
from pathlib import Path

from kvatlas.engines.prompts.rules import PromptRules
from kvatlas.tokenization.files import first_line
from kvatlas.tokenization.template import ChatTemplate

_log = logging.getLogger(__name__)
_MAX_BYTES = 1 << 20


def read_server_template(name: str | None, rules: PromptRules) -> ChatTemplate | None:
    """Return the template in a file, or None if this machine has no usable file of that name."""
    if name is None:
        return None
    path = Path(name)
    try:
        if not path.is_file() or path.stat().st_size > _MAX_BYTES:
            raise ValueError("this machine has no such file of at most 1 MiB")
        return ChatTemplate(rules.read_template(path.read_text("utf-8")))
    except (OSError, ValueError, RecursionError) as error:
        _log.warning(
            "cannot use the workers' chat template %a: %s; name a copy with --chat-template",
            name,
            first_line(error),
        )
        return None
