"""How TensorRT-LLM turns a request into a prompt."""

from kvatlas.engines.prompts.rules import PromptRules

PROMPT_RULES = PromptRules()
