"""The doctor's checks of whether kvatlas can know the tokens of a request.

Each check sends the worker a request. It compares the token count in the answer with the tokens
from the gateway's two sources, which are the local tokenizer and the worker's own routes.
"""

import asyncio
import contextlib
from typing import Any, NamedTuple

import msgspec

from kvatlas.api import chat, messages, responses
from kvatlas.api.inputs import ChatInput, RenderInput, TextInput
from kvatlas.api.route import Route
from kvatlas.clients.engine import EngineError
from kvatlas.doctor.findings import CheckResult, broken, ok, skipped, weak
from kvatlas.engines.models import ServedModel
from kvatlas.engines.prompts.rules import TemplateTraits
from kvatlas.fleet.worker import Worker
from kvatlas.probing.prober import ProbeError, Prober, ProbeResult
from kvatlas.probing.variants import Body, ProbeIdentity, ProbeVariant, variants_of
from kvatlas.tokenization.problems import TokenizerError
from kvatlas.tokenization.server_template import read_server_template
from kvatlas.tokenization.settings import TokenizerSettings
from kvatlas.tokenization.tokenizer import LocalTokenizer, load_tokenizer

_CHAT = variants_of(chat.ROUTE)[0]
_TEXT = "Tokens: 12,345 é ✓"
_NOT_OFFERED = (403, 404, 405)
_NAME_THE_TOKENIZER = "give kvatlas the model's tokenizer with --tokenizer NAME_OR_FOLDER"


class AgentRequest(NamedTuple):
    """A request with the unusual parts that one coding agent sends."""

    agent: str
    route: Route
    fields: Body
    """The fields that replace those of the route's plain request."""
    tools: list[Any]
    """The tools are left out if the worker refuses them, as it does without a tool parser."""


_SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
_TOOL = {"name": "read", "description": "Read a file."}
CLAUDE_CODE = AgentRequest(
    "Claude Code",
    messages.ROUTE,
    {
        "system": [
            {"type": "text", "text": "You write code."},
            {"type": "text", "text": "Be brief."},
        ],
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": _TEXT}]},
            {"role": "system", "content": "The folder is empty."},
        ],
    },
    [{**_TOOL, "input_schema": _SCHEMA}],
)
CODEX = AgentRequest(
    "Codex",
    responses.ROUTE,
    {
        "instructions": "You write code.",
        "input": [
            {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}
            for role, text in (("developer", "Be brief."), ("user", _TEXT))
        ],
    },
    [
        {
            "type": "namespace",
            "name": "files",
            "description": "Work with files.",
            "tools": [{"type": "function", **_TOOL, "parameters": _SCHEMA}],
        }
    ],
)


class _Comparison(NamedTuple):
    """The tokens of one request from each source, packed as u32, and the count in its answer."""

    local: bytes | None
    remote: bytes | None
    counted: int | None

    @property
    def remote_is_right(self) -> bool:
        return _has_count(self.remote, self.counted)

    @property
    def local_is_right(self) -> bool:
        if self.remote_is_right:
            return self.local == self.remote
        return _has_count(self.local, self.counted)

    def describe_failure(self, subject: str) -> str:
        """Say why neither source is right."""
        tokens = self.remote or self.local
        if tokens is None:
            return f"neither the worker nor kvatlas can tell the tokens of {subject}"
        return f"it counts {self.counted} tokens for {subject}, and kvatlas {_length(tokens)}"


class PromptChecks:
    """The checks of one worker's prompts. `load_tokenizer` must be called first."""

    def __init__(
        self, worker: Worker, model: ServedModel, prober: Prober, settings: TokenizerSettings
    ) -> None:
        self.text_tokens = b""
        """The tokens of the prompt that `text` has checked."""
        self._worker = worker
        self._model = model
        self._prober = prober
        self._settings = settings
        self._rules = worker.engine.prompt_rules
        self._render_flag = worker.engine.setup_flags.render
        self._local: LocalTokenizer | None = None
        self._load_error = TokenizerError("it does not say where its model is from")
        self._serves_chats = True

    async def load_tokenizer(self) -> None:
        stated = self._rules.tokenizer_name(self._model, self._worker.info.tokenizer)
        source = self._settings.source_of(self._model, stated)
        if source is None:
            return
        template = self._settings.template_of(self._model) or await asyncio.to_thread(
            read_server_template, self._worker.info.template_file, self._rules
        )
        try:
            self._local = await asyncio.to_thread(load_tokenizer, source, template)
        except TokenizerError as error:
            self._load_error = error

    async def text(self, variant: ProbeVariant, text: str, answer: ProbeResult) -> CheckResult:
        """Check the tokens of a text prompt that has already been sent."""
        body = variant.body(ProbeIdentity(self._model.id), text)
        comparison = await self._compare(variant.route, body, answer)
        right = comparison.remote if comparison.remote_is_right else comparison.local
        self.text_tokens = right or b""
        return self._judge(comparison, "a text", "--tokenizer")

    async def chat(self) -> CheckResult | None:
        """Check the tokens of a plain chat. Return None if the worker takes no chats."""
        body = self._plain_chat()
        answer = await self._send(chat.ROUTE, body)
        if isinstance(answer, ProbeError):  # A model without a chat template declines.
            self._serves_chats = False
            return None
        comparison = await self._compare(chat.ROUTE, body, answer)
        local = self._local
        if local is None or local.encodes_chats or local.limitation is None:
            return self._judge(comparison, "a chat", "--chat-template")
        cause = local.limitation.cause
        remedy = local.limitation.remedy
        if not comparison.remote_is_right:
            detail = f"{comparison.describe_failure('a chat')}: {cause}"
            return weak(detail, None) if remedy is None else broken(detail, remedy)
        detail = f"texts are tokenized locally, and chats by the worker: {cause}"
        return ok(detail) if remedy is None else weak(detail, remedy)

    async def render(self) -> CheckResult:
        if self._render_flag is None:
            return skipped(f"{self._worker.engine.name} has no render routes")
        if not self._serves_chats:
            return skipped("it takes no chats")
        route = f"{chat.ROUTE.path}/render"
        try:
            await self._render(chat.ROUTE, self._plain_chat())
        except EngineError as error:
            if error.status not in _NOT_OFFERED:
                return weak(f"its render route fails: {error}", "see the engine's log")
            return weak(
                f"{route} is closed, so images and unusual requests cannot be predicted",
                f"start it with {self._render_flag}",
            )
        return ok(f"{route} tells the tokens of a request")

    async def agent_request(self, request: AgentRequest) -> CheckResult:
        route = request.route
        plain = variants_of(route)[0].body(ProbeIdentity(self._model.id), _TEXT)
        without_tools = {**plain, **request.fields}
        subject = f"a request like {request.agent}'s"
        body = {**without_tools, "tools": request.tools}
        answer = await self._send(route, body)
        if isinstance(answer, ProbeError) and answer.status == 404:
            return skipped(f"it does not serve {route.path}")
        if isinstance(answer, ProbeError):
            body = without_tools
            answer = await self._send(route, body)
        if isinstance(answer, ProbeError):
            return skipped(f"it refuses {subject}: {answer}")
        if "tools" not in body:
            subject += " without its tools, which it refuses"
        comparison = await self._compare(route, body, answer)
        if comparison.local_is_right:
            return ok(f"kvatlas makes the tokens of {subject}")
        if comparison.remote_is_right:
            return ok(f"the worker tells the tokens of {subject}")
        detail = f"{route.path} would not be predicted: {comparison.describe_failure(subject)}"
        if self._render_flag is not None and not await self._renders_chats():
            return broken(detail, f"start it with {self._render_flag}")
        if self._local is None:
            return weak(detail, self._load_error.remedy or _NAME_THE_TOKENIZER)
        return weak(detail, None)

    def _judge(self, comparison: _Comparison, subject: str, flag: str) -> CheckResult:
        """Judge a plain request, whose local tokens the operator can correct with `flag`."""
        if comparison.local_is_right:
            return ok("the local tokenizer agrees with the engine's")
        if self._local is None:
            cause = self._load_error.cause
            remedy = self._load_error.remedy or _NAME_THE_TOKENIZER
            if comparison.remote_is_right:
                return weak(f"the worker has to tokenize each request: {cause}", remedy)
            return broken(f"{comparison.describe_failure(subject)}: {cause}", remedy)
        remedy = self._local.mismatch_advice or f"give kvatlas the {flag} that the engine has"
        limitation = self._local.limitation
        if limitation is not None and self._local.encodes_chats:
            remedy = f"{limitation.remedy}, since {limitation.cause}"
        if comparison.remote_is_right:
            detail = f"the local tokens differ for {subject}, so the worker has to tokenize"
            return weak(detail, remedy)
        return broken(comparison.describe_failure(subject), remedy)

    async def _compare(self, route: Route, body: Body, answer: ProbeResult) -> _Comparison:
        """Return the best comparison among the ways in which the engine may read a request.

        The gateway tries the same readings, when the token counts in answers contradict it.
        """
        [item] = route.parse_body(msgspec.json.encode(body)).inputs
        given = item.chat if isinstance(item, RenderInput) else item
        assert isinstance(given, TextInput | ChatInput)
        rendered = None
        if isinstance(given, ChatInput) and self._render_flag is not None:
            with contextlib.suppress(EngineError):
                rendered = await self._render(route, body)
        comparisons = []
        for prompt in self._readings(given):
            local = None if self._local is None else self._local.tokenize(prompt)
            remote = rendered or await self._tokenize_on_worker(prompt)
            comparisons.append(_Comparison(local, remote, answer.tokens))
        return max(
            comparisons,
            key=lambda one: (one.local_is_right, one.remote_is_right),
            default=_Comparison(None, rendered, answer.tokens),
        )

    def _readings(self, given: TextInput | ChatInput) -> list[TextInput | ChatInput]:
        """Return the prompts that the engine may make of an input, with the likeliest first."""
        template = None if self._local is None else self._local.template
        likely = self._rules.likely_options(template.traits if template else TemplateTraits())
        alternatives = self._rules.alternatives(given, likely)
        prompts = (self._rules.convert(given, options) for options in alternatives)
        return [prompt for prompt in prompts if isinstance(prompt, TextInput | ChatInput)]

    async def _tokenize_on_worker(self, prompt: TextInput | ChatInput) -> bytes | None:
        body = self._rules.tokenize_body(prompt, self._model.id)
        if body is None:
            return None
        try:
            return await self._worker.client.tokenize(body, None, self._rules.tokenize_path)
        except EngineError:
            return None

    async def _render(self, route: Route, body: Body) -> bytes:
        rendered = await self._worker.client.render(route.path, msgspec.json.encode(body), None)
        return rendered.tokens

    async def _renders_chats(self) -> bool:
        try:
            await self._render(chat.ROUTE, self._plain_chat())
        except EngineError as error:
            return error.status not in _NOT_OFFERED
        return True

    async def _send(self, route: Route, body: Body) -> ProbeResult | ProbeError:
        """Send a request. Return the error if the worker declines it, and raise any other."""
        try:
            answer, _ = await self._prober.post(route, body, key=0)
        except ProbeError as error:
            if error.declined:
                return error
            raise
        return answer

    def _plain_chat(self) -> Body:
        return _CHAT.body(ProbeIdentity(self._model.id), _TEXT)


def _length(tokens: bytes) -> int:
    return len(memoryview(tokens).cast("I"))


def _has_count(tokens: bytes | None, count: int | None) -> bool:
    """Tell whether there are tokens, and they agree with an answer's count if it has one."""
    return tokens is not None and count in (None, _length(tokens))
