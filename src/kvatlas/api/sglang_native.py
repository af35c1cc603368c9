"""SGLang's own routes, `/generate` and `/encode`, which take text or token ids."""

import re
from typing import Any

from msgspec import Raw

from kvatlas.api.completions import NULL, read_prompts
from kvatlas.api.inputs import Input
from kvatlas.api.loose_types import loose_bool, loose_int
from kvatlas.api.request import ParsedRequest, RequestBody, body_parser
from kvatlas.api.route import Route, SampleRequest
from kvatlas.api.stream import CHOICE_CHUNKS, StreamFormat


class _NativeBody(RequestBody):
    text: Raw = NULL
    input_ids: Raw = NULL
    input_embeds: Any = None
    image_data: Any = None
    audio_data: Any = None
    video_data: Any = None
    session_params: Any = None
    return_logprob: Any = None

    def inputs(self, data: bytes, max_inputs: int) -> list[Input]:
        others = self.input_embeds, self.image_data, self.audio_data, self.video_data
        if any(other is not None for other in others) or self.session_params:
            raise ValueError("the prompt has more than its text")
        if self.input_ids != NULL:
            return read_prompts(self, "input_ids", self.input_ids, max_inputs)
        return read_prompts(self, "text", self.text, max_inputs)

    def wants_prompt_logprobs(self) -> bool:
        """Tell whether logprobs are asked for, which may shorten the hit by any amount."""
        return bool(loose_bool(self.return_logprob, "return_logprob"))

    def read_sampling(self, request: ParsedRequest) -> None:
        if isinstance(self.sampling_params, dict):
            request.samples = loose_int(self.sampling_params.get("n"), "n") or 1
            limit = loose_int(self.sampling_params.get("max_new_tokens"), "max_new_tokens")
            request.max_output_tokens = limit or 0


def _samples(path: str, **fields: Any) -> tuple[SampleRequest, ...]:
    """SGLang copies a request for each prompt in a list, and the copy could lose the salt."""
    return (
        SampleRequest(path, lambda text, image: {"text": text, **fields}),
        SampleRequest(f"{path}, list", lambda text, image: {"text": [text], **fields}),
    )


_PARSER = body_parser(_NativeBody)

ROUTES = (
    Route(
        path="/generate",
        other_methods=("PUT",),
        kind="generate",
        parser=_PARSER,
        lora_field="lora_path",
        takes_batches=True,
        stream=StreamFormat(
            token_event=re.compile(rb'"meta_info"'),
            final_event=CHOICE_CHUNKS.final_event,
            error_event=CHOICE_CHUNKS.error_event,
            # Every chunk has the counts, so only the last one of an answer is decoded.
            usage_hint=b'"finish_reason"',
            usage_event=re.compile(rb'"finish_reason"\s*:\s*\{'),
            names_events=False,
        ),
        samples=_samples("/generate", sampling_params={"max_new_tokens": 1, "temperature": 0}),
    ),
    Route(
        path="/encode",
        other_methods=("PUT",),
        kind="pool",
        parser=_PARSER,
        lora_field="lora_path",
        samples=_samples("/encode"),
    ),
)
