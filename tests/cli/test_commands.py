import asyncio
import signal
import socket
from importlib.metadata import version

import aiohttp
import pytest
from typer.testing import CliRunner

from kvatlas.cli import app
from tests.support.engine import Engine
from tests.support.net import Publisher, kvatlas_process, until
from tests.support.wire import stored, tokens


async def test_index_takes_dynamos_flags_and_stops_on_sigterm():
    with Publisher() as publisher:
        flags = f"--workers 7:1={publisher.address} --block-size 4 --model-name m --threads 4"
        flags += " --routing-group blue --salt-scheme Dynamo"
        with kvatlas_process("index", *flags.split()) as (process, [url], _):
            assert url.startswith("http://127.0.0.1:")
            await publisher.subscribed()
            publisher.send(stored([1], tokens(1)), rank=1)
            query = {"model_name": "m", "routing_group": "blue", "token_ids": tokens(2)}

            async def matched():
                async with aiohttp.request("POST", f"{url}/query", json=query) as response:
                    return (await response.json())["scores"] == {"7": {"1": 4}}

            await until(matched)
            process.terminate()
            assert process.wait(10) == 0


async def test_serve_answers_on_both_ports_and_logs_no_secret(tokenizer_folder, tmp_path):
    engine = await Engine(tokenizer_folder).start()
    template = tmp_path / "a=b.jinja"
    template.write_text("differs")
    server = kvatlas_process("serve", "--worker", engine.url, "--chat-template", str(template))
    process, [public, admin], log = await asyncio.to_thread(server.__enter__)
    try:
        body = {"messages": [{"role": "user", "content": "secret " * 9}], "cache_salt": "secret"}
        async with aiohttp.ClientSession() as session:

            async def predicted():
                async with session.post(f"{public}/v1/chat/completions", json=body) as response:
                    return int(response.headers["x-kvatlas-predicted-tokens"])

            await engine.publisher.subscribed()
            assert await predicted() == 0
            assert await until(predicted) == 80
            for url in (f"{public}/health", f"{admin}/health", f"{admin}/metrics"):
                async with session.get(url) as response:
                    assert response.status == 200
                    assert "secret" not in await response.text()
        process.send_signal(signal.SIGINT)
        assert await asyncio.to_thread(process.wait, 10) == 0
        assert "secret" not in log.read_text()
        assert "Traceback" not in log.read_text()
    finally:
        server.__exit__(None, None, None)
        await engine.stop()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("serve --worker http://a --model tiny", "when none is named"),
        ("worker --prefix-match-unit 5", "5 does not divide the block size 16"),
        ("worker --lora-modules sql", "NAME=NAME_OR_FOLDER"),
        ('worker --pooler-config {"pooling_type":"MEAN"}', "only LAST pooling"),
        ('worker --pooler-config {"max_embed_length":9}', "unknown field `max_embed_length`"),
        ("worker --kv-events-config {", "--kv-events-config"),
        ("serve --worker localhost:8000", "expected a URL such as"),
        ("serve --worker http://a:port", "expected a URL such as"),
        ("serve --worker http://me:pw@a", "cannot hold a password"),
        ("serve --worker http://a,http://b", "repeat --worker"),
        ("serve --worker http://a,events=5557", "invalid ZMQ endpoint"),
        ("serve --worker http://a --worker http://a/", "named twice"),
        ("serve --worker http://a --chat-template missing.jinja", "No such file"),
        ("index --workers 1=tcp://a:1", "--block-size"),
        ("index --workers pod=tcp://a:1 --block-size 4", "ID[:RANK]=ENDPOINT"),
        ("index --salt-scheme other", "deepinfra"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    result = CliRunner().invoke(app, arguments.split())
    assert result.exit_code == 2
    assert message in result.output


def test_the_version_flag_prints_the_version():
    result = CliRunner().invoke(app, ["--version"])
    assert result.exit_code == 0
    assert result.output == f"kvatlas {version('kvatlas')}\n"


@pytest.mark.parametrize("variable", ["KVATLAS__", "KVATLAS_VERSION", "KVATLAS_SHOW_VERSION"])
def test_no_variable_makes_a_command_print_the_version(variable):
    result = CliRunner().invoke(app, ["simulate", "missing.jsonl"], env={variable: "1"})
    assert result.exit_code == 1
    assert "No such file" in result.output


def test_a_port_that_is_taken_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = CliRunner().invoke(app, ["index", "--port", str(port)])
    assert result.exit_code == 1
    assert f"cannot listen on 127.0.0.1:{port}: Address already in use" in result.output
