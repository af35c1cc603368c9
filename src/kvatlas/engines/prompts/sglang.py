"""How SGLang turns a request into a prompt."""

from typing import Any

from kvatlas.api.inputs import ChatInput, TextInput
from kvatlas.engines.prompts.common import without_nulls
from kvatlas.engines.prompts.rules import PromptRules, ServerOptions, TemplateTraits
from kvatlas.engines.prompts.sglang_chat import convert_chat
from kvatlas.engines.prompts.sglang_messages import convert_messages
from kvatlas.engines.prompts.sglang_responses import convert_responses


def _likely_options(traits: TemplateTraits) -> ServerOptions:
    return ServerOptions(
        merges_system=not traits.prints_late_system,
        has_reasoning_parser=traits.mentions_thinking or traits.reads_reasoning,
        template_reads_reasoning=traits.reads_reasoning,
        takes_images=traits.mentions_media,
    )


def _tokenize_body(prompt: TextInput | ChatInput, model: str) -> dict[str, Any] | None:
    """Leave out `add_generation_prompt`, since with it a last assistant message is read anew."""
    if isinstance(prompt, TextInput):
        return {"model": model, **prompt.tokenize_body()}
    if prompt.tokenize_differs:
        return None
    body = {
        "model": model,
        "messages": prompt.messages,
        "tools": prompt.tools,
        "tool_choice": prompt.tool_choice,
        "chat_template_kwargs": prompt.variables or None,
        "continue_final_message": prompt.continue_final_message,
    }
    return without_nulls(body)


def _read_template(text: str) -> str:
    return text.strip("\n").replace("\\n", "\n")


PROMPT_RULES = PromptRules(
    convert_chat=convert_chat,
    convert_messages=convert_messages,
    convert_responses=convert_responses,
    likely_options=_likely_options,
    uncertain_options=(
        "merges_system",
        "template_reads_reasoning",
        "has_reasoning_parser",
        "takes_images",
    ),
    tokenize_body=_tokenize_body,
    read_template=_read_template,
    reads_tokenizer_fields=False,
)
