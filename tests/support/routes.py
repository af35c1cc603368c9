"""The routes that tests of caching and isolation must cover."""

from kvatlas.api import ROUTES

CACHE_ROUTES = {path: route for path, route in ROUTES.items() if route.uses_cache}
