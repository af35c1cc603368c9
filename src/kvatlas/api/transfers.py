"""What a request's body means for transfers of KV cache between workers."""

import json
from enum import StrEnum
from typing import Any, NamedTuple

from kvatlas.api.json_edit import members, with_members
from kvatlas.api.loose_types import loose_bool, loose_int
from kvatlas.api.request import ParsedRequest
from kvatlas.api.route import Route
from kvatlas.api.transfer_params import PARAMS

TRANSFER_FIELDS = (
    PARAMS,
    "bootstrap_host",
    "bootstrap_port",
    "bootstrap_room",
    "disagg_prefill_dp_rank",
)
"""The fields with which a router tells an engine to send or fetch blocks."""

_SAMPLING_FIELDS = ("n", "best_of", "use_beam_search", "prompt_logprobs")
_INSPECTED_FIELDS = frozenset(
    [
        *TRANSFER_FIELDS,
        *_SAMPLING_FIELDS,
        *("sampling_params", "truncate_prompt_tokens", "truncation", "background"),
        *("return_logprob", "logprob_start_len"),
    ]
)
_UNSTREAMED: dict[str, Any] = {"stream": False, "stream_options": None}


class Hazard(StrEnum):
    """A feature of a request with which some engine's transfers go wrong."""

    SEVERAL_PROMPTS = "several prompts"
    SEVERAL_SAMPLES = "n above 1"
    PROMPT_LOGPROBS = "logprobs of the prompt"
    TRUNCATION = "a truncated prompt"
    """Where the prompt is cut may depend on the output limit, which differs between the legs."""
    STORED_STATE = "a stored or background response"
    UNKNOWN_LIMITS = "this route"
    """The route has no known way to limit its output, or may hold any number of prompts."""


class TransferFacts(NamedTuple):
    own_fields: list[str]
    """The transfer fields that the client has set."""
    hazards: frozenset[Hazard]


def inspect_for_transfers(route: Route, parsed: ParsedRequest, body: bytes) -> TransferFacts:
    """Look at a body that is known to be a JSON object. A value that is unclear is a hazard."""
    fields = {
        member.name: json.loads(body[member.value_start : member.end].decode(errors="replace"))
        for member in members(body)
        if member.name in _INSPECTED_FIELDS
    }
    hazards = _sampling_hazards(fields)
    sampling = fields.get("sampling_params")
    for one in sampling if isinstance(sampling, list) else [sampling]:
        if isinstance(one, dict):
            hazards |= _sampling_hazards(one)
    # SGLang's `return_logprob` covers only the output, unless it is told where to start.
    is_only_output = "return_logprob" in fields and fields.get("logprob_start_len") in (None, -1)
    if not (parsed.reads_cache or is_only_output):
        hazards.add(Hazard.PROMPT_LOGPROBS)
    if route.takes_batches and len(parsed.inputs) != 1:
        hazards.add(Hazard.SEVERAL_PROMPTS)
    if fields.get("truncate_prompt_tokens") is not None or fields.get("truncation") == "auto":
        hazards.add(Hazard.TRUNCATION)
    if parsed.previous_response_id is not None or _may_be_true(fields.get("background")):
        hazards.add(Hazard.STORED_STATE)
    if route.one_token is None:
        hazards.add(Hazard.UNKNOWN_LIMITS)
    own_fields = [name for name in TRANSFER_FIELDS if fields.get(name) not in (None, {})]
    return TransferFacts(own_fields, frozenset(hazards))


def limited_to_one_token(route: Route, body: bytes, fields: dict[str, Any]) -> bytes:
    """Return a body that asks for one token without a stream, and has these further fields."""
    assert route.one_token is not None
    changes = {**_UNSTREAMED, **route.one_token, **fields}
    for member in members(body):
        limits = route.one_token.get(member.name)
        if isinstance(limits, dict) and body[member.value_start] == ord("{"):
            edited = with_members(body[member.value_start : member.end], limits)
            changes[member.name] = json.loads(edited.decode(errors="replace"))
    return with_members(body, changes)


def _sampling_hazards(fields: dict[str, Any]) -> set[Hazard]:
    hazards = set()
    is_single = _is_one(fields.get("n")) and _is_one(fields.get("best_of"))
    if not is_single or _may_be_true(fields.get("use_beam_search")):
        hazards.add(Hazard.SEVERAL_SAMPLES)
    if fields.get("prompt_logprobs") is not None:
        hazards.add(Hazard.PROMPT_LOGPROBS)
    return hazards


def _is_one(value: Any) -> bool:
    try:
        return loose_int(value, "the number") in (None, 1)
    except ValueError:
        return False


def _may_be_true(value: Any) -> bool:
    try:
        return bool(loose_bool(value, "the flag"))
    except ValueError:
        return True
