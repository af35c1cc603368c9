"""How TensorRT-LLM turns a request into a prompt.

Its conversions are taken to be vLLM's, and only the token counts in its answers can confirm that.
"""

from typing import Any

from msgspec.structs import replace

from kvatlas.api.inputs import ChatInput, TextInput
from kvatlas.engines.prompts import vllm


def _tokenize_body(prompt: TextInput | ChatInput, model: str) -> dict[str, Any] | None:
    """The route takes only plain text, and cannot be told to leave out the special tokens."""
    if isinstance(prompt, TextInput) and prompt.add_special_tokens:
        return {"prompt": prompt.text}
    return None


PROMPT_RULES = replace(
    vllm.PROMPT_RULES,
    tokenize_path="/_internal/tokenize",
    tokenize_body=_tokenize_body,
    has_render_routes=False,
    model_id_names_tokenizer=True,
)
