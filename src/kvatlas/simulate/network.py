"""The links over which simulated workers send each other KV cache."""

from kvatlas.simulate.settings import EngineConfig, FleetConfig


class Network:
    """Each worker has one link out and one link in. A link carries one transfer at a time."""

    def __init__(self, fleet: FleetConfig, engine: EngineConfig) -> None:
        self.moved_tokens = 0
        self._rate = fleet.link_rate
        self._fixed_seconds = engine.transfer_seconds
        self._sends_until = [0.0] * fleet.workers
        self._receives_until = [0.0] * fleet.workers

    def transfer(self, sender: int, receiver: int, tokens: int, now: float) -> float:
        """Queue a transfer on both links, and return the time at which it is complete."""
        self.moved_tokens += tokens
        seconds = tokens / self._rate
        self._sends_until[sender] = max(self._sends_until[sender], now) + seconds
        self._receives_until[receiver] = max(self._receives_until[receiver], now) + seconds
        return max(self._sends_until[sender], self._receives_until[receiver]) + self._fixed_seconds
