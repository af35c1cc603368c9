"""Loading a model's tokenizer in the background, and again after a failure."""

import math
import threading
import time
from collections.abc import Callable

from kvatlas.engines.prompts.rules import PromptRules, TemplateTraits
from kvatlas.tokenization.server_template import read_server_template
from kvatlas.tokenization.template import ChatTemplate
from kvatlas.tokenization.tokenizer import LocalTokenizer, load_tokenizer

FIRST_RETRY_SECONDS = 2.0
_LONGEST_RETRY_SECONDS = 300.0
_WITHOUT_TEMPLATE = TemplateTraits(accepts_late_system=False)
"""vLLM merges the system messages of a model whose chats are not rendered with a template."""


class TokenizerLoader:
    """Holds a model's local tokenizer, once that has been loaded."""

    def __init__(
        self,
        template: ChatTemplate | None,
        rules: PromptRules,
        on_loaded: Callable[[TemplateTraits], None],
        warn: Callable[[str], None],
    ) -> None:
        """The two callbacks are called in the loading thread."""
        self.tokenizer: LocalTokenizer | None = None
        self._template = template
        self._rules = rules
        self._on_loaded = on_loaded
        self._warn = warn
        self._source: str | None = None
        self._template_file: str | None = None
        self._is_loading = False
        self._next_attempt = math.inf
        self._delay = FIRST_RETRY_SECONDS

    def offer(self, source: str | None, template_file: str | None) -> None:
        """Name a folder or model to load from. A new one is tried at once, if none has loaded.

        `template_file` is the workers' own chat template, which is used unless one was given.
        """
        self._template_file = template_file
        if source and source != self._source:
            self._source = source
            self._next_attempt = -math.inf
        self.load_if_due()

    def load_if_due(self) -> None:
        if self.tokenizer is not None or self._is_loading or time.monotonic() < self._next_attempt:
            return
        self._is_loading = True
        # The thread is a daemon, so that a slow download cannot keep the process from ending.
        threading.Thread(target=self._load, args=(self._source,), daemon=True).start()

    def _load(self, source: str) -> None:
        try:
            template = self._template or read_server_template(self._template_file, self._rules)
            tokenizer = load_tokenizer(source, template)
        except ValueError as error:
            self._warn(
                f"{error}. Its workers will tokenize until a later attempt succeeds; "
                "--tokenizer names another folder or model to load from"
            )
            if source == self._source:
                self._next_attempt = time.monotonic() + self._delay
                self._delay = min(2 * self._delay, _LONGEST_RETRY_SECONDS)
        else:
            template = template or tokenizer.template
            self._on_loaded(_WITHOUT_TEMPLATE if template is None else template.traits)
            self.tokenizer = tokenizer
        finally:
            self._is_loading = False
