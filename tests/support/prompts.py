"""The prompts that real engines made of many requests, as tests/live/record_prompts.py saw."""

import gzip
import hashlib
import json
from functools import cache
from pathlib import Path

from kvatlas.api import ROUTES
from kvatlas.api.inputs import RenderInput
from kvatlas.engines import ENGINES
from kvatlas.tokenization.template import ChatTemplate

FOLDER = Path(__file__).parents[1] / "data" / "prompts"
TEMPLATES = {
    "chatml": FOLDER.parents[1] / "live" / "chatml_tools.jinja",
    "parts": FOLDER / "parts.jinja",
    "fields": FOLDER / "fields.jinja",
}
PLACES = (
    "messages.role",
    "messages.content.type",
    "messages.content.tool.type",
    "input.role",
    "input.type",
    "input.content.type",
    "input.output.type",
    "tools.type",
    "tool_choice.type",
    "thinking.type",
)
"""The places in a request at which the engines' request models list roles or types."""


@cache
def recording(engine):
    return json.loads(gzip.decompress((FOLDER / f"{engine}.json.gz").read_bytes()))


@cache
def template(name):
    return ChatTemplate(TEMPLATES[name].read_text())


def convert(engine, template_name, path, body):
    """Return kvatlas's reading of a request, for a server that has one of the templates."""
    rules = ENGINES[engine].prompt_rules
    [item] = ROUTES[path].parse_body(json.dumps(body).encode()).inputs
    given = item.chat if isinstance(item, RenderInput) else item
    return rules.convert(given, rules.likely_options(template(template_name).traits))


def digest(value):
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def values_at(value, place):
    """Return the words at a place in a request. Each list on the way stands for its entries."""
    found = [value]
    for name in place.split("."):
        fields = [one[name] for one in found if isinstance(one, dict) and name in one]
        found = [entry for one in fields for entry in (one if isinstance(one, list) else [one])]
    return {one for one in found if isinstance(one, str)}
