"""Noticing in a target's events that it has a request's whole prompt."""

import itertools

from kvatlas.index import Index
from kvatlas.scope import Prompt

_WATCHED_PREFILLS = 16
"""Only so many of a target's oldest prompts are compared with its events."""


class PrefillWatch:
    def __init__(self, index: Index) -> None:
        self._index = index
        self._targets: dict[int, str] = {}
        self._prompts: dict[str, dict[int, Prompt]] = {}
        """For each target, the prompts that its events are to show, by request and oldest first."""

    def add(self, request_id: int, target: str, prompt: Prompt) -> None:
        self._targets[request_id] = target
        self._prompts.setdefault(target, {})[request_id] = prompt

    def has(self, request_id: int) -> bool:
        return request_id in self._targets

    def discard(self, request_id: int) -> None:
        target = self._targets.pop(request_id, None)
        if target is not None:
            del self._prompts[target][request_id]
            if not self._prompts[target]:
                del self._prompts[target]

    def take_shown(self, target: str) -> list[int]:
        """Return the requests whose prompts a target now holds, and stop watching those."""
        if target not in self._prompts or not self._index.has_worker(target):
            return []
        block_size = self._index.worker(target).block_size
        shown = [
            request_id
            for request_id, prompt in itertools.islice(
                self._prompts[target].items(), _WATCHED_PREFILLS
            )
            if len(prompt) - self._index.match_worker(target, prompt).longest_matched <= block_size
        ]
        for request_id in shown:
            self.discard(request_id)
        return shown
