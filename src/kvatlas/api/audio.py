"""OpenAI's speech-to-text routes, whose requests are forms. They take no salt."""

from kvatlas.api.route import Route
from kvatlas.api.stream import CHOICE_CHUNKS

ROUTES = tuple(
    Route(path=path, kind="generate", takes_form=True, stream=CHOICE_CHUNKS, for_tenants=False)
    for path in ("/v1/audio/transcriptions", "/v1/audio/translations")
)
