"""Choices in the JSON of OpenAI's completions and chats, with vLLM's additions."""

from typing import Any

from kvatlas.tokenization.tokenizer import LocalTokenizer
from kvatlas.worker.choices import Choice, Delta
from kvatlas.worker.sampling import Logprobs
from kvatlas.worker.schema import Chat, Completion
from kvatlas.worker.text import CONTEXT

Json = dict[str, Any]


class ResponseBuilder:
    def __init__(self, body: Completion | Chat, tokenizer: LocalTokenizer) -> None:
        self._body, self._tokenizer = body, tokenizer

    def head(self, request_id: str) -> Json:
        if isinstance(self._body, Completion):
            return {"id": f"cmpl-{request_id}", "object": "text_completion"}
        kind = "chat.completion.chunk" if self._body.stream else "chat.completion"
        return {"id": f"chatcmpl-{request_id}", "object": kind}

    def choice(self, choice: Choice, delta: Delta) -> Json:
        if isinstance(self._body, Completion):
            content = self._completion(choice, delta)
        else:
            content = self._chat(choice, delta)
        return {
            "index": choice.index,
            **content,
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
            "token_ids": delta.tokens if self._body.return_token_ids else None,
        }

    def opening(self, choice: Choice) -> Json:
        """A streamed chat's first chunk. OpenAI's client would count its logprobs twice."""
        delta = {"role": "assistant", "content": ""}
        return {"index": choice.index, "delta": delta, "logprobs": None, "finish_reason": None}

    def about_prompt(self, choice: Choice) -> Json:
        """A completion has these in each choice, and a chat at the top."""
        sequence, found = choice.sequence, dict[str, Any]()
        if self._body.return_token_ids:
            found["prompt_token_ids"] = sequence.prompt.tokens.tolist()
        if self._body.prompt_logprobs is not None:
            scored = enumerate(sequence.prompt_logprobs, 1)
            found["prompt_logprobs"] = [None, *(self._ranked(choice, *each) for each in scored)]
        return found

    def _completion(self, choice: Choice, delta: Delta) -> Json:
        sequence, text, position = choice.sequence, delta.text, delta.position
        entries: list[Logprobs | None] = list(delta.logprobs)
        if delta.first and self._body.echo:
            prompt = sequence.prompt.tokens.tolist()
            text = (choice.prompt_text or self._tokenizer.decode(prompt, skip_special=False)) + text
            entries[:0], position = (
                [None, *sequence.prompt_logprobs],
                0,
            )  # nothing predicts the first
        found = {
            "text": text,
            "logprobs": None,
            **(self.about_prompt(choice) if delta.first else {}),
        }
        if self._body.logprobs is not None:
            tokens, offsets, tops = [], [], list[Json | None]()
            for at, entry in enumerate(entries, position):
                tokens.append(self._name(choice, at, sequence.tokens[at]))
                offsets.append(choice.offset)
                choice.offset += len(tokens[-1])
                top = (
                    [*entry.top[: self._body.logprobs], (entry.token, entry.value)] if entry else []
                )
                tops.append({self._name(choice, at, token): value for token, value in top} or None)
            found["logprobs"] = {
                "tokens": tokens,
                "text_offset": offsets,
                "token_logprobs": [entry and entry.value for entry in entries],
                "top_logprobs": tops,
            }
        return found

    def _chat(self, choice: Choice, delta: Delta) -> Json:
        def scored(position: int, token: int, value: float) -> Json:
            name, text = self._name(choice, position, token), self._text(choice, position, token)
            return {"token": name, "logprob": value, "bytes": list(text.encode())}

        content = [
            {**scored(at, e.token, e.value), "top_logprobs": [scored(at, *pair) for pair in e.top]}
            for at, e in enumerate(delta.logprobs, delta.position)
        ]
        logprobs = {"content": content} if self._body.logprobs else None
        if self._body.stream:
            return {"delta": {"content": delta.text}, "logprobs": logprobs}
        return {"message": {"role": "assistant", "content": delta.text}, "logprobs": logprobs}

    def _ranked(self, choice: Choice, position: int, entry: Logprobs) -> Json:
        top = enumerate(entry.top[: self._body.prompt_logprobs], 1)
        return {
            str(t): {
                "logprob": value,
                "rank": rank,
                "decoded_token": self._text(choice, position, t),
            }
            for rank, (t, value) in [(entry.rank, (entry.token, entry.value)), *top]
        }

    def _name(self, choice: Choice, position: int, token: int) -> str:
        if self._body.return_tokens_as_token_ids:
            return f"token_id:{token}"
        return self._text(choice, position, token)

    def _text(self, choice: Choice, position: int, token: int) -> str:
        """What a token adds to those before it. A character counts for the token that ends it."""
        before = choice.sequence.tokens[max(position - CONTEXT, 0) : position].tolist()
        old, new = (
            self._tokenizer.decode(tokens, skip_special=False).rstrip("\ufffd")
            for tokens in (before, [*before, token])
        )
        return new[len(old) :]
