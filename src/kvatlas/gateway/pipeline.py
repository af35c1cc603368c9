"""The path of one request through the gateway. It is all that a front end calls.

    with pipeline.begin(route, request, request_id) as context:  # Check the API key.
        await context.prepare()  # Admit the request, set its salt, parse and tokenize it.
        while forward := await context.next_attempt():  # Wait for canaries, and choose a worker.
            ...  # The front end sends `forward`, and shows the answer to `context.on_response`.
            if not await context.end_attempt():  # Release the load, and learn from the usage.
                break

The pipeline carries none of the answer's bytes, but it does run the first leg of a handoff. Leaving
the `with` block releases all that the request holds. Whatever all requests share, such as the
limits and the router, belongs to the coordinator.
"""

from dataclasses import dataclass

from kvatlas.api.route import Route
from kvatlas.gateway.auth import Authenticator
from kvatlas.gateway.request_context import FrontParts, RequestContext, StoredResponseContext
from kvatlas.gateway.routed_context import RoutedContext
from kvatlas.web.http import Request


@dataclass
class Pipeline(FrontParts):
    authenticator: Authenticator

    def begin(
        self, route: Route, request: Request, request_id: str, response_id: str | None = None
    ) -> RequestContext:
        """Authenticate a request, or raise HttpError. `response_id` is the `{id}` in its path."""
        caller = self.authenticator.authenticate(request, request_id, route.takes_form)
        if response_id is not None:
            return StoredResponseContext(self, route, request, caller, response_id)
        return RoutedContext(self, route, request, caller)

    def list_models(self, request: Request, request_id: str) -> list[dict[str, object]]:
        """Return the entries of `/v1/models` that the caller may use, or raise HttpError."""
        caller = self.authenticator.authenticate(request, request_id)
        entries = self.fleet.models.entries(self.fleet.workers.values(), caller.may_use)
        return [caller.model_entry(entry) for entry in entries]
