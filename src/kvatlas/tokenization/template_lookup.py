"""Finding the traits of the chat template that a model's workers are taken to use."""

from kvatlas.engines.prompts.rules import TemplateTraits
from kvatlas.tokenization import huggingface
from kvatlas.tokenization.files import ModelFiles
from kvatlas.tokenization.template import ChatTemplate


def template_traits(source: str, template: ChatTemplate | None) -> TemplateTraits:
    """Return the traits of `template`, or else of the model's own. This blocks while it downloads.

    Some families have no usable template, and get the traits of an unknown one.
    """
    if template is not None:
        return template.traits
    try:
        files = ModelFiles(source)
        sources = huggingface.template_sources(files, huggingface.read_config(files))
        return ChatTemplate(sources["default"]).traits
    except (ValueError, LookupError, TypeError):
        return TemplateTraits()
