import pytest
import typer
from typer.testing import CliRunner

from kvatlas.cli import app
from kvatlas.gateway import app as gateway

TOML = """
token = "from-the-top"

[serve]
worker = ["http://a:1", "http://b:2,engine=sglang"]
Port = 1
admin_port = 2
max-in-flight = 3
peers = ["http://p:1", "http://q:1"]
insecure-no-token = true

[index]
port = 9
"""


@pytest.fixture
def serve(monkeypatch, tmp_path):
    def run(text, *flags, encoding="utf-8", **env):
        def running(settings):
            found.append(settings)
            raise typer.Exit

        found, path = [], tmp_path / "kvatlas.toml"
        monkeypatch.setattr(gateway, "running", running)
        path.write_bytes(text.encode(encoding))
        result = CliRunner().invoke(app, ["serve", *flags, "--config", str(path)], env=env)
        return found[0] if found else (result.exit_code, " ".join(result.output.split()))

    return run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_go_before_the_environment_and_that_before_the_file(serve, encoding):
    env = {"KVATLAS_SERVE_PORT": "10", "KVATLAS_SERVE_ADMIN_PORT": "20"}
    got = serve(TOML.replace("\n", "\r\n"), "--port=100", encoding=encoding, **env)
    assert (got.port, got.admin_port, got.max_in_flight) == (100, 20, 3)
    assert [(one.url, one.engine) for one in got.workers] == [
        ("http://a:1", None),
        ("http://b:2", "sglang"),
    ]
    assert (got.peers, got.admin_auth.token, got.lock.waived) == (
        ["http://p:1", "http://q:1"],
        "from-the-top",
        True,
    )


def test_the_environment_alone_will_do(serve):
    got = serve("", KVATLAS_SERVE_WORKER="http://a:1 http://b:2", KVATLAS_WORKER_KEY="k\n")
    assert (len(got.workers), got.worker_key) == (2, "k")
    got = serve("worker = 'http://a:1'", KVATLAS_TOKEN="all", KVATLAS_SERVE_TOKEN="own")
    assert got.admin_auth.token == "own"


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("prot = 1", "did you mean port?"),
        ("[serve]\nblock-size = 1", "not an option of serve"),
        ("[server]", "did you mean serve?"),
        ("workers = ['http://a:1']", "did you mean worker?"),
        ("[tenants]\nfile = 'x'", "must be text"),
        ("token = false", "leave it out"),
        ("port = ", "at end of document"),
        ("port = 1.5", "--port"),
        ("port = [1, 2]", "one value"),
        ("port = 2026-01-01", "must be text"),
        ("admin-port = 1\nadmin_port = 1", "given twice"),
        ("worker-timeout = nan", "seconds"),
        ("ca-file = '/nowhere'", "No such file"),
        ("policy = 'best'", "choose one of"),
    ],
)
def test_a_mistake_is_named(serve, text, says):
    status, output = serve(text)
    assert (status, says in output) == (2, True), output


def test_every_command_with_a_server_takes_a_file():
    commands = typer.main.get_command(app).commands
    without = [
        name for name, one in commands.items() if "config" not in {p.name for p in one.params}
    ]
    assert without == ["tenants"]
