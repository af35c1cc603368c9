"""These tests pass the engines' recorded streams through the format of each route."""

import json

import pytest

from kvatlas.api import ROUTES
from kvatlas.api.sse import event_data
from kvatlas.gateway.response_reader import ResponseReader
from kvatlas.web.http import HttpError
from tests.support import recorded

ENGINES = ("vllm", "sglang")
PARTS = ("streams", "other_streams")
WITHOUT_USAGE = ("/api/chat", "/api/generate", "/cohere/v2/chat")
"""Ollama's streams have no counts, and Cohere's have them in a form that is not read."""
STREAMING_ROUTES = [path for path, route in ROUTES.items() if route.stream is not None]


def recorded_streams(*endings):
    """Return a test case for each recorded stream with one of these endings."""
    return [
        pytest.param(path, stream["events"], id=f"{engine} {path} {name}")
        for engine in ENGINES
        for part in PARTS
        for path, streams in recorded.load(engine)[part].items()
        for name, stream in streams.items()
        if "events" in stream and name.removesuffix("_with_usage") in endings
    ]


class ReadStream:
    """A ResponseReader for a route, with the number of the chunk at which each thing happened."""

    def __init__(self, path, chunks):
        self.first_tokens = []
        self.ended_at = None
        self.output = b""
        self._number = 0
        stream = ROUTES[path].stream
        content_type = "application/x-ndjson" if stream.is_json_lines else "text/event-stream"
        self.reader = ResponseReader(
            200,
            [("content-type", content_type)],
            [],
            stream,
            withhold_usage=False,
            on_first_token=lambda: self.first_tokens.append(self._number),
        )
        for chunk in chunks:
            self.output += self.reader.on_chunk(chunk)
            if self.ended_at is None and self.reader.has_ended:
                self.ended_at = self._number
            self._number += 1


def texts(events):
    return [event["text"].encode() for event in events]


def payload(event):
    data = event if event.startswith(b"{") else event_data(event).strip()
    return {} if data == b"[DONE]" else json.loads(data)


def has_output(event):
    """Tell whether an event carries generated output, by decoding it as a client would."""
    fields = payload(event)
    if "type" in fields:
        return fields["type"].endswith((".delta", "content_block_delta", "content-delta"))
    if "done" in fields:  # This is a line of Ollama's API.
        return bool(fields.get("response") or fields.get("message", {}).get("content"))
    if "output_ids" in fields:
        return bool(fields["output_ids"])
    for choice in fields.get("choices", ()):
        delta = choice.get("delta", {})
        if choice.get("text") or delta.get("content") or delta.get("tool_calls"):
            return True
    return False


@pytest.mark.parametrize("path", STREAMING_ROUTES)
def test_every_stream_format_has_recordings(path):
    paths = [one for engine in ENGINES for part in PARTS for one in recorded.load(engine)[part]]
    covered = [ROUTES[one].stream for one in paths]
    assert ROUTES[path].stream in covered, (
        f"add {path} to OTHER_STREAMING_ROUTES in tests/live/record_answers.py, and record it"
    )


@pytest.mark.parametrize(
    ("path", "events"), recorded_streams("completed", "incomplete", "tool_call")
)
def test_the_first_token_is_the_first_event_with_output(path, events):
    chunks = texts(events)
    expected = next(number for number, chunk in enumerate(chunks) if has_output(chunk))
    assert ReadStream(path, chunks).first_tokens == [expected]


@pytest.mark.parametrize(
    ("path", "events"), recorded_streams("completed", "incomplete", "tool_call", "empty")
)
def test_a_served_stream_ends_at_its_last_event(path, events):
    read = ReadStream(path, texts(events))
    assert (read.ended_at, read.reader.failure) == (len(events) - 1, None)
    assert not any(events[number]["before_prefill"] for number in read.first_tokens)
    assert read.output == b"".join(texts(events))


@pytest.mark.parametrize(("path", "events"), recorded_streams("completed"))
@pytest.mark.parametrize("size", [1, 7, 1 << 20])
def test_a_stream_reads_the_same_however_it_is_cut(path, events, size):
    whole = b"".join(texts(events))
    read = ReadStream(path, [whole[at : at + size] for at in range(0, len(whole), size)])
    assert (read.output, len(read.first_tokens), read.reader.has_ended) == (whole, 1, True)
    assert read.reader.usage == ReadStream(path, texts(events)).reader.usage


@pytest.mark.parametrize(("path", "events"), recorded_streams("completed", "incomplete"))
def test_the_usage_counts_the_whole_prompt_and_the_output(path, events):
    usage = ReadStream(path, texts(events)).reader.usage
    if path in WITHOUT_USAGE:
        assert usage is None
    elif any('"usage":{' in event["text"] or "meta_info" in event["text"] for event in events):
        assert usage.prompt_tokens > 700
        assert usage.output_tokens > 0
    else:
        assert usage is None
        assert ROUTES[path].stream.usage_is_optional


@pytest.mark.parametrize(("path", "events"), recorded_streams("bad_schema", "too_long"))
def test_an_error_event_ends_a_stream_as_a_failure(path, events):
    chunks = texts(events)
    errors = [
        number
        for number, chunk in enumerate(chunks)
        if "error" in payload(chunk) or payload(chunk).get("type") == "response.failed"
    ]
    read = ReadStream(path, chunks)
    if errors:
        assert (read.ended_at, read.reader.failure.code) == (errors[0], "worker_error")
    else:  # On the Responses route, vLLM breaks the connection instead.
        assert (read.ended_at, read.first_tokens) == (None, [])


@pytest.mark.parametrize(("path", "events"), recorded_streams("completed"))
def test_generated_text_is_not_mistaken_for_an_event(path, events):
    imitation = 'event: error\ndata: {"error": 1}\n\ndata: [DONE]\n\nevent: message_stop\n\n'
    chunk = next(chunk for chunk in texts(events) if has_output(chunk))
    inserted = b'{"note":%b,' % json.dumps(imitation + '{"done": true}').encode()
    read = ReadStream(path, [chunk.replace(b"{", inserted, 1)])
    assert (read.first_tokens, read.ended_at, read.reader.failure) == ([0], None, None)


@pytest.mark.parametrize("path", STREAMING_ROUTES)
def test_a_comment_is_no_token(path):
    read = ReadStream(path, [b": keep-alive\n\n"])
    assert (read.first_tokens, read.ended_at) == ([], None)


@pytest.mark.parametrize("path", STREAMING_ROUTES)
def test_the_gateways_own_error_event_is_an_error_to_the_next_gateway(path):
    event = ReadStream(path, []).reader.interrupt(HttpError(502, "it broke", "worker_failed"))
    assert payload(event)["error"]["code"] == "worker_failed"
    assert ReadStream(path, [event]).reader.is_error
