"""Builds the JSON of OpenAI's completions and chats, with the fields that vLLM adds."""

from typing import Any

from kvatlas.tokenization.tokenizer import LocalTokenizer
from kvatlas.worker.choices import ChoiceDelta, ChoiceOutput
from kvatlas.worker.detokenizer import CONTEXT_TOKENS
from kvatlas.worker.sampling import TokenLogprobs
from kvatlas.worker.schema import ChatParams, CompletionParams

Json = dict[str, Any]


class ResponseBuilder:
    """Builds the parts of one request's response, or of its stream chunks."""

    def __init__(self, params: CompletionParams | ChatParams, tokenizer: LocalTokenizer) -> None:
        self._params = params
        self._tokenizer = tokenizer

    def common_fields(self, request_id: str, model_name: str, created: int) -> Json:
        """Return the fields with which the response, or each of its chunks, begins."""
        if isinstance(self._params, CompletionParams):
            prefix = "cmpl"
            kind = "text_completion"
        else:
            prefix = "chatcmpl"
            kind = "chat.completion.chunk" if self._params.stream else "chat.completion"
        response_id = f"{prefix}-{request_id}"
        return {"id": response_id, "object": kind, "created": created, "model": model_name}

    def choice(self, choice: ChoiceOutput, delta: ChoiceDelta) -> Json:
        """Return the entry in `choices` that carries a delta."""
        if isinstance(self._params, CompletionParams):
            content = self._completion_content(choice, delta)
        else:
            content = self._chat_content(choice, delta)
        return {
            "index": choice.index,
            **content,
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
            "token_ids": delta.tokens if self._params.return_token_ids else None,
        }

    def role_choice(self, choice: ChoiceOutput) -> Json:
        """Return the entry that opens a streamed chat.

        The entry has no token, because OpenAI's client counts a first chunk's logprobs twice.
        """
        delta = {"role": "assistant", "content": ""}
        return {"index": choice.index, "delta": delta, "logprobs": None, "finish_reason": None}

    def prompt_fields(self, choice: ChoiceOutput) -> Json:
        """Return the prompt's token ids and logprobs, as far as the client has asked for them.

        A completion has these fields in each choice, and a chat has them at the top level.
        """
        fields: Json = {}
        if self._params.return_token_ids:
            fields["prompt_token_ids"] = choice.sequence.prompt.tokens.tolist()
        if self._params.prompt_logprobs is not None:
            entries = [
                self._prompt_logprob_entry(choice, position, logprobs)
                for position, logprobs in enumerate(choice.sequence.prompt_logprobs, 1)
            ]
            fields["prompt_logprobs"] = [None, *entries]
        return fields

    def _completion_content(self, choice: ChoiceOutput, delta: ChoiceDelta) -> Json:
        text = delta.text
        start = delta.position
        entries: list[TokenLogprobs | None] = list(delta.logprobs)
        if delta.is_first and self._params.echo:
            text = self._prompt_text(choice) + text
            start = 0
            # The prompt's first token has no logprob, because nothing predicts it.
            entries = [None, *choice.sequence.prompt_logprobs, *entries]
        content: Json = {"text": text, "logprobs": None}
        if delta.is_first:
            content.update(self.prompt_fields(choice))
        if self._params.logprobs is not None:
            content["logprobs"] = self._completion_logprobs(choice, start, entries)
        return content

    def _completion_logprobs(
        self, choice: ChoiceOutput, start: int, entries: list[TokenLogprobs | None]
    ) -> Json:
        """Return a completion's `logprobs` for the tokens from position `start` on."""
        names = []
        offsets = []
        top_logprobs: list[Json | None] = []
        for position, entry in enumerate(entries, start):
            name = self._token_name(choice, position, choice.sequence.tokens[position])
            names.append(name)
            offsets.append(choice.text_offset)
            choice.text_offset += len(name)
            if entry is None:
                top_logprobs.append(None)
                continue
            top = [*entry.top[: self._params.logprobs], (entry.token, entry.value)]
            top_logprobs.append(
                {self._token_name(choice, position, token): value for token, value in top}
            )
        return {
            "tokens": names,
            "text_offset": offsets,
            "token_logprobs": [None if entry is None else entry.value for entry in entries],
            "top_logprobs": top_logprobs,
        }

    def _chat_content(self, choice: ChoiceOutput, delta: ChoiceDelta) -> Json:
        logprobs = self._chat_logprobs(choice, delta) if self._params.logprobs else None
        if self._params.stream:
            return {"delta": {"content": delta.text}, "logprobs": logprobs}
        return {"message": {"role": "assistant", "content": delta.text}, "logprobs": logprobs}

    def _chat_logprobs(self, choice: ChoiceOutput, delta: ChoiceDelta) -> Json:
        def describe(position: int, token: int, value: float) -> Json:
            return {
                "token": self._token_name(choice, position, token),
                "logprob": value,
                "bytes": list(self._token_text(choice, position, token).encode()),
            }

        content = [
            {
                **describe(position, entry.token, entry.value),
                "top_logprobs": [describe(position, token, value) for token, value in entry.top],
            }
            for position, entry in enumerate(delta.logprobs, delta.position)
        ]
        return {"content": content}

    def _prompt_logprob_entry(
        self, choice: ChoiceOutput, position: int, entry: TokenLogprobs
    ) -> Json:
        """Return the prompt's own token at a position, and the likeliest tokens, by token id."""
        top = enumerate(entry.top[: self._params.prompt_logprobs], 1)
        return {
            str(token): {
                "logprob": value,
                "rank": rank,
                "decoded_token": self._token_text(choice, position, token),
            }
            for rank, (token, value) in [(entry.rank, (entry.token, entry.value)), *top]
        }

    def _prompt_text(self, choice: ChoiceOutput) -> str:
        if choice.prompt_text:
            return choice.prompt_text
        return self._tokenizer.decode(choice.sequence.prompt.tokens.tolist(), skip_special=False)

    def _token_name(self, choice: ChoiceOutput, position: int, token: int) -> str:
        if self._params.return_tokens_as_token_ids:
            return f"token_id:{token}"
        return self._token_text(choice, position, token)

    def _token_text(self, choice: ChoiceOutput, position: int, token: int) -> str:
        """Return the text that a token would add at this position of the sequence.

        A character that spans several tokens belongs to the token that completes it.
        """
        context = choice.sequence.tokens[max(position - CONTEXT_TOKENS, 0) : position].tolist()
        before = self._tokenizer.decode(context, skip_special=False).rstrip("\ufffd")
        after = self._tokenizer.decode([*context, token], skip_special=False).rstrip("\ufffd")
        return after[len(before) :]
