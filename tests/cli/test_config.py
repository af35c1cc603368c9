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
    """Return a function that gives the settings that `serve` reads, or else its error."""

    def run(text, *flags, encoding="utf-8", **env):
        captured = []

        def running(settings):
            captured.append(settings)
            raise typer.Exit

        path = tmp_path / "kvatlas.toml"
        monkeypatch.setattr(gateway, "running", running)
        path.write_bytes(text.encode(encoding))
        result = CliRunner().invoke(app, ["serve", *flags, "--config", str(path)], env=env)
        if captured:
            return captured[0]
        return result.exit_code, " ".join(result.output.split())

    return run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_override_variables_and_variables_override_the_file(serve, encoding):
    env = {"KVATLAS_SERVE_PORT": "10", "KVATLAS_SERVE_ADMIN_PORT": "20"}
    settings = serve(TOML.replace("\n", "\r\n"), "--port=100", encoding=encoding, **env)
    assert (settings.port, settings.admin_port, settings.max_in_flight) == (100, 20, 3)
    assert [(worker.url, worker.engine) for worker in settings.workers] == [
        ("http://a:1", None),
        ("http://b:2", "sglang"),
    ]
    assert settings.peers == ["http://p:1", "http://q:1"]
    assert settings.admin_auth.token == "from-the-top"
    assert settings.admin_auth.waived


def test_options_can_come_from_variables_alone(serve):
    settings = serve("", KVATLAS_SERVE_WORKER="http://a:1 http://b:2", KVATLAS_WORKER_KEY="k\n")
    assert (len(settings.workers), settings.worker_key) == (2, "k")
    settings = serve("worker = 'http://a:1'", KVATLAS_TOKEN="all", KVATLAS_SERVE_TOKEN="own")
    assert settings.admin_auth.token == "own"


@pytest.mark.parametrize(
    ("text", "message"),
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
def test_a_mistake_is_named(serve, text, message):
    status, output = serve(text)
    assert status == 2
    assert message in output


def test_every_command_but_tenants_takes_a_configuration_file():
    commands = typer.main.get_command(app).commands
    without = [
        name
        for name, command in commands.items()
        if "config" not in {option.name for option in command.params}
    ]
    assert without == ["tenants"]
