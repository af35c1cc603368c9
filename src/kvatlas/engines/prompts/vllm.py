"""How vLLM turns a request into a prompt."""

from kvatlas.engines.prompts.rules import PromptRules, ServerOptions, TemplateTraits
from kvatlas.engines.prompts.vllm_chat import convert_chat
from kvatlas.engines.prompts.vllm_messages import convert_messages
from kvatlas.engines.prompts.vllm_responses import convert_responses


def _likely_options(traits: TemplateTraits) -> ServerOptions:
    return ServerOptions(
        merges_system=not traits.accepts_late_system,
        can_disable_thinking=traits.can_disable_thinking,
        prints_whole_calls=traits.prints_whole_calls,
    )


PROMPT_RULES = PromptRules(
    convert_chat=convert_chat,
    convert_messages=convert_messages,
    convert_responses=convert_responses,
    likely_options=_likely_options,
    uncertain_options=("merges_system", "hides_unusable_tools", "can_disable_thinking"),
    has_render_routes=True,
)
