import pytest

from kvatlas.gateway.settings import CorsSettings
from kvatlas.tenants.file import TenantFile, editing

ORIGIN = {"origin": "https://app.example"}
PREFLIGHT = {
    **ORIGIN,
    "access-control-request-method": "POST",
    "access-control-request-headers": "Authorization, content-type",
}


async def preflight(gateway):
    async with gateway.session.options(
        f"{gateway.url}/v1/completions", headers=PREFLIGHT
    ) as answer:
        return answer.status, answer.headers.get("access-control-allow-origin"), await answer.text()


async def test_a_preflight_needs_no_key_and_an_error_can_be_read(cluster, tmp_path):
    with editing(tmp_path / "tenants.json", create=True):
        pass
    tenants = TenantFile(tmp_path / "tenants.json")
    gateway = await cluster.gateway(await cluster.engine(), tenants=tenants)
    assert await preflight(gateway) == (200, "*", "")
    for route, status in ("completions", 401), ("nowhere", 404):
        async with gateway.post(route, json={}, headers=ORIGIN) as answer:
            assert (answer.status, answer.headers["access-control-allow-origin"]) == (status, "*")


async def test_a_browser_can_read_that_its_body_is_too_large(cluster):
    gateway = await cluster.gateway(await cluster.engine(), max_body_bytes=10)
    async with gateway.post(json={"prompt": "a" * 100}, headers=ORIGIN) as answer:
        assert (answer.status, answer.headers.getall("access-control-allow-origin")) == (413, ["*"])


@pytest.mark.parametrize("stream", [False, True])
async def test_only_an_allowed_origin_may_read_an_answer(cluster, stream):
    engine = await cluster.engine()
    cors = CorsSettings(["https://App.example/"], allow_credentials=True)
    gateway = await cluster.gateway(engine, cors=cors)
    body = {"prompt": "a", "stream": stream}
    async with gateway.post(json=body, headers=ORIGIN) as answer:
        assert answer.headers.getall("access-control-allow-origin") == [ORIGIN["origin"]]
        assert answer.headers["access-control-allow-credentials"] == "true"
        assert "x-kvatlas-worker" in answer.headers["access-control-expose-headers"]
    async with gateway.post(json=body, headers={"origin": "https://other.example"}) as answer:
        assert "access-control-allow-origin" not in answer.headers
    # A worker that saw the origin would add its own permission.
    assert not [headers for _, headers in engine.received if "origin" in headers]


@pytest.mark.parametrize("field", ["origins", "methods", "headers"])
async def test_a_refused_preflight_names_the_flag(cluster, field):
    gateway = await cluster.gateway(await cluster.engine(), cors=CorsSettings(**{field: ["x"]}))
    status, allowed, text = await preflight(gateway)
    assert (status, allowed) == (400, None)
    assert f"--allowed-{field}" in text
