"""Choices in the JSON of OpenAI's completions and chats, with vLLM's additions."""

from typing import Any

from kvatlas.prompts.tokenizer import LocalTokenizer
from kvatlas.worker.choices import Choice, Delta
from kvatlas.worker.sampling import Logprobs
from kvatlas.worker.schema import Chat, Completion

Json = dict[str, Any]


class Wording:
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
            content = self._chat(delta)
        return {
            "index": choice.index,
            **content,
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
            "token_ids": delta.tokens if self._body.return_token_ids else None,
        }

    def about_prompt(self, choice: Choice) -> Json:
        """A completion has these in each choice, and a chat at the top."""
        sequence, found = choice.sequence, dict[str, Any]()
        if self._body.return_token_ids:
            found["prompt_token_ids"] = sequence.prompt.tokens.tolist()
        if self._body.prompt_logprobs is not None:
            found["prompt_logprobs"] = [None, *map(self._ranked, sequence.prompt_logprobs)]
        return found

    def _completion(self, choice: Choice, delta: Delta) -> Json:
        text, entries = delta.text, list(delta.logprobs)
        prompt = choice.sequence.prompt.tokens.tolist() if delta.first and self._body.echo else []
        if prompt:
            text = self._tokenizer.decode(prompt, skip_special=False) + text
            entries[:0] = choice.sequence.prompt_logprobs
        found = {
            "text": text,
            "logprobs": None,
            **(self.about_prompt(choice) if delta.first else {}),
        }
        if self._body.logprobs is not None:
            unscored = [None] * len(prompt[:1])  # nothing predicts the first token
            tokens = [self._name(token) for token in (*prompt, *delta.tokens)]
            offsets = []
            for token in tokens:
                offsets.append(choice.offset)
                choice.offset += len(token)
            tops = ([*e.top[: self._body.logprobs], (e.token, e.value)] for e in entries)
            found["logprobs"] = {
                "tokens": tokens,
                "text_offset": offsets,
                "token_logprobs": [*unscored, *(entry.value for entry in entries)],
                "top_logprobs": [*unscored, *({self._name(t): v for t, v in top} for top in tops)],
            }
        return found

    def _chat(self, delta: Delta) -> Json:
        message = {**({"role": "assistant"} if delta.first else {}), "content": delta.text}
        content = [
            {
                **self._entry(e.token, e.value),
                "top_logprobs": [self._entry(*pair) for pair in e.top],
            }
            for e in delta.logprobs
        ]
        return {
            "delta" if self._body.stream else "message": message,
            "logprobs": {"content": content} if self._body.logprobs else None,
        }

    def _entry(self, token: int, value: float) -> Json:
        return {
            "token": self._name(token),
            "logprob": value,
            "bytes": [*self._text(token).encode()],
        }

    def _ranked(self, entry: Logprobs) -> Json:
        top = enumerate(entry.top[: self._body.prompt_logprobs], 1)
        ranks = [(entry.rank, (entry.token, entry.value)), *top]
        return {
            str(token): {"logprob": value, "rank": rank, "decoded_token": self._text(token)}
            for rank, (token, value) in ranks
        }

    def _name(self, token: int) -> str:
        return f"token_id:{token}" if self._body.return_tokens_as_token_ids else self._text(token)

    def _text(self, token: int) -> str:
        return self._tokenizer.decode([token], skip_special=False)
