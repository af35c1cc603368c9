import asyncio
import socket
import ssl

import pytest
import trustme

from kvatlas.fleet.membership import read_workers
from kvatlas.fleet.settings import WorkerSpec
from kvatlas.web.server import StartupError
from tests.support.net import until
from tests.support.tenants import tenant_file

PROMPT = list(range(70))


async def wait_until_up(gateway, *urls):
    async def holds():
        return [worker["url"] for worker in await gateway.workers() if worker["up"]] == list(urls)

    await until(holds)


async def change(gateway, method, **options):
    async with gateway.session.request(method, f"{gateway.admin}/workers", **options) as response:
        return response.status, await response.json()


async def test_workers_come_and_go_through_the_api(cluster):
    engine = await cluster.engine()
    gateway = await cluster.gateway()
    assert (await gateway.ask(prompt="a")).status == 503
    status, worker = await change(gateway, "POST", json={"url": engine.url})
    assert (status, worker["up"], worker["source"]) == (201, True, "the admin API")
    await engine.publisher.subscribed()
    assert [(await gateway.ask(prompt=PROMPT)).predicted for _ in range(2)] == [0, 64]

    engine.before_finish = asyncio.Event()
    async with gateway.post(json={"prompt": PROMPT, "stream": True}) as response:
        assert (await change(gateway, "DELETE", params={"url": f"{engine.url}/"}))[0] == 200
        assert (await gateway.ask(prompt="a")).status == 503
        engine.before_finish.set()
        assert (await response.read()).endswith(b"[DONE]\n\n")
    assert await gateway.metric("requests_total") == 0
    assert (await change(gateway, "DELETE", json={"url": engine.url}))[0] == 404
    for body in {}, {"url": "ftp://x"}, {"url": engine.url, "colour": "red"}, []:
        assert (await change(gateway, "POST", json=body))[0] == 400
    assert (await change(gateway, "POST", json={"url": engine.url}))[1]["up"]


async def test_a_file_is_watched_and_a_bad_edit_changes_nothing(cluster, tmp_path, caplog):
    first = await cluster.engine()
    second = await cluster.engine()
    path = tmp_path / "workers"
    with pytest.raises(StartupError, match="No such file"):
        await cluster.gateway(workers_file=path)
    path.write_text(first.url)
    gateway = await cluster.gateway(workers_file=path)
    await first.publisher.subscribed()
    await gateway.ask(prompt=PROMPT)
    path.write_text(f"{first.url}\n{second.url}")
    await wait_until_up(gateway, first.url, second.url)
    assert (await gateway.ask(prompt=PROMPT)).predicted == 64
    assert (await change(gateway, "DELETE", params={"url": first.url}))[0] == 409
    path.write_text(f"{second.url}\nnonsense")
    await until(lambda: "line 2: expected a URL" in caplog.text)
    assert "line 2" in (await gateway.get("/overview"))["problems"][0]
    await wait_until_up(gateway, first.url, second.url)
    path.write_text(second.url)
    await wait_until_up(gateway, second.url)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_as_people_save_it(tmp_path, encoding):
    text = "# fleet\r\n\r\n  http://a:1 , Engine=SGLang  # é\r\nhttp://b:2\r\nhttp://b:2\r\n"
    path = tmp_path / "workers"
    path.write_bytes(text.encode(encoding))
    assert [(one.url, one.engine) for one in read_workers(path)] == [
        ("http://a:1", "sglang"),
        ("http://b:2", None),
    ]


@pytest.fixture
def names(monkeypatch):
    """Return a list whose last item is what `fleet.test` resolves to: addresses or an error."""
    answers = []
    real = socket.getaddrinfo

    def resolve(host, *rest, **options):
        if host != "fleet.test":
            return real(host, *rest, **options)
        if isinstance(answers[-1], int):
            raise socket.gaierror(answers[-1], "no luck")
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (one, 0)) for one in answers[-1]]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    return answers


async def test_dns_names_the_workers(cluster, names, caplog):
    engine = await cluster.engine()
    engine.has_sources = False
    events = engine.publisher.address
    names.append(socket.EAI_NONAME)
    text = f"{engine.url},events=connect:{events}".replace("127.0.0.1", "fleet.test")
    gateway = await cluster.gateway(workers_dns=[text])
    assert "names no worker" in caplog.text
    names.append(["127.0.0.1"])
    await wait_until_up(gateway, engine.url)
    assert (await gateway.workers())[0]["listeners"][0]["endpoint"] == events
    names.append(socket.EAI_AGAIN)
    await until(lambda: "keeping the workers" in caplog.text)
    assert (await gateway.ask(prompt="a")).status == 200
    names.append(socket.EAI_NONAME)
    await wait_until_up(gateway)


async def test_a_workers_key_replaces_the_clients(cluster, tmp_path):
    first = await cluster.engine(events=None)
    second = await cluster.engine(events=None)
    first.key = "one"
    second.key = "two"
    without = await cluster.gateway(first.url)
    assert "--worker-key" in (await without.workers())[0]["problem"]
    tenants, keys = tenant_file(tmp_path, "a")
    for settings in {}, {"tenants": tenants}:
        gateway = await cluster.gateway(
            first.url, f"{second.url},key=two", worker_key="one", **settings
        )
        # Until the gateway has loaded its own tokenizer, workers tokenize every request.
        await gateway.every_worker(lambda worker: worker["local_tokenizer"])
        replies = [await gateway.ask(headers=keys["a"], prompt=f"{n}" * 40) for n in range(4)]
        assert {(one.status, one.worker) for one in replies} == {
            (200, first.url),
            (200, second.url),
        }
        assert await gateway.metric("tokenized_total", source="worker") == 3


async def test_https_workers_are_verified(cluster, tmp_path, names):
    authority = trustme.CA()
    engine = cluster.stopped_engine()
    ca_file = str(tmp_path / "ca.pem")
    authority.cert_pem.write_to_path(ca_file)
    engine.tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("fleet.test").configure_cert(engine.tls)
    await engine.start()
    names.append(["127.0.0.1"])
    named, direct = (f"https://{host}:{engine.port}" for host in ("fleet.test", "127.0.0.1"))
    for gateway in (
        await cluster.gateway(workers_dns=[named]),
        await cluster.gateway(direct, ca_file=ca_file),
    ):
        assert "certificate is refused" in (await gateway.workers())[0]["problem"]
    gateway = await cluster.gateway(workers_dns=[named], ca_file=ca_file)
    await engine.publisher.subscribed()
    assert [(await gateway.ask(prompt=PROMPT)).predicted for _ in range(2)] == [0, 64]
    async with gateway.post(json={"prompt": "a", "stream": True}) as response:
        assert (await response.read()).endswith(b"[DONE]\n\n")


@pytest.mark.parametrize(
    "text",
    [
        "http://a key=%s",
        "http://a,api_key=%s",
        "http://a,key:%s",
        "http://a,%s",
        "http://u:%s@a:99999",
        "key=%s",
        "http://a,events=tcp://a key=%s",
        "http://a,engine=vllm key=%s",
    ],
)
def test_a_misplaced_key_is_not_repeated(text):
    with pytest.raises(ValueError, match=r"^(?!.*secret)"):
        WorkerSpec.parse(text % "secret")
