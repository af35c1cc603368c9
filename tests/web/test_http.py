"""Tests of the lookup of a route."""

import pytest

from kvatlas.web.http import HttpError, Request, find_route

ROUTES = {
    "/health": ("GET", "health"),
    "/query": ("POST", "query"),
    "/workers": {"GET": "list", "POST": "add", "DELETE": "remove"},
}


def request(method, path):
    return Request(method, path, query="", headers={}, body=b"", start_stream=None)


@pytest.mark.parametrize(
    ("method", "path", "handler"),
    [
        ("GET", "/health", "health"),
        ("HEAD", "/health", "health"),
        ("GET", "/workers", "list"),
        ("HEAD", "/workers", "list"),
        ("POST", "/workers", "add"),
        ("DELETE", "/workers", "remove"),
    ],
)
def test_the_path_and_the_method_choose_the_handler(method, path, handler):
    assert find_route(ROUTES, request(method, path)) == handler


@pytest.mark.parametrize(
    ("method", "path", "allowed"),
    [("HEAD", "/query", "POST"), ("PUT", "/workers", "GET, POST, DELETE")],
)
def test_a_wrong_method_is_refused_with_the_allowed_ones(method, path, allowed):
    with pytest.raises(HttpError, match=f"not {method}") as raised:
        find_route(ROUTES, request(method, path))
    assert raised.value.status == 405
    assert raised.value.headers == [("allow", allowed)]


def test_an_unknown_path_is_refused_with_the_known_ones():
    with pytest.raises(HttpError, match="/health, /query, /workers") as raised:
        find_route(ROUTES, request("GET", "/other"))
    assert raised.value.status == 404
