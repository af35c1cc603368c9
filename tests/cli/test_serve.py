"""The flags of `kvatlas serve` that need reading."""

import logging
import sys

import pytest
from typer.testing import CliRunner

from kvatlas.cli import app
from kvatlas.gateway.settings import CorsSettings


@pytest.fixture
def serve(monkeypatch):
    """Return a function that runs the command, and gives its settings or else its error text."""
    level = logging.getLogger("kvatlas").level
    started = []
    monkeypatch.setattr("kvatlas.gateway.app.running", started.append)
    monkeypatch.setattr(sys.modules["kvatlas.cli.serve"], "run_server", lambda service: None)

    def run(*flags):
        result = CliRunner().invoke(app, ["serve", "--local-workers=0", *flags])
        return started.pop() if result.exit_code == 0 else result.output

    yield run
    logging.getLogger("kvatlas").setLevel(level)


def test_cors_lists_are_json_as_for_vllm_or_have_commas(serve):
    flags = '--allowed-origins=["https://a", "https://b"]', "--allowed-methods=GET, POST"
    expected = CorsSettings(["https://a", "https://b"], ["GET", "POST"], ["*"], True)
    assert serve(*flags, "--allow-credentials").cors == expected


def test_a_cors_list_may_have_spaces_as_other_variables_do(serve, monkeypatch):
    monkeypatch.setenv("KVATLAS_SERVE_ALLOWED_ORIGINS", "https://a https://b")
    assert serve().cors.origins == ["https://a", "https://b"]


def test_aliases_are_read_and_the_log_level_is_set(serve):
    settings = serve("--model-alias=claude-*=org/m", "--log-level=ERROR")
    assert settings.model_aliases == {"claude-*": "org/m"}
    assert logging.getLogger("kvatlas").level == logging.ERROR


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model-alias=m"], "expected NAME=MODEL"),
        (["--model-alias=a=m", "--model-alias=a=n"], "given twice"),
        (["--model-alias=a=m,b=m"], "several aliases"),
        (["--model-alias=a,b=m"], "several aliases"),
        (["--allowed-origins=[https://a]"], "no JSON list"),
        (["--tokenizer=/no/such/folder"], "not a folder"),
        (["--tokenizer=m=models/org/mistyped"], "not a folder"),
        ([f"--tokenizer={__file__}"], "not a folder"),
    ],
)
def test_a_mistake_in_a_flag_is_an_error_that_names_it(serve, flags, message):
    assert message in serve(*flags)


def test_a_tokenizer_may_be_a_folder_or_a_name_on_the_hub(serve, tmp_path):
    settings = serve(f"--tokenizer={tmp_path}", "--tokenizer=m=org/name")
    assert settings.tokenizers == {"": str(tmp_path), "m": "org/name"}
