import json
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
from typer.testing import CliRunner

from kvatlas.cli import app
from kvatlas.tenants.config import Tenant, key_digest
from kvatlas.tenants.file import TenantFile, editing, read

# As version 1 was first written. It must open, with the same salts, in every later release.
VERSION_1 = f"""{{"version": 1, "secret": "{"ab" * 32}", "tenants": {{
  "alice": {{"keys": ["{key_digest("k")}"], "id": "1",
    "models": ["m"], "adapters": [], "max_in_flight": 2}}}}}}
"""
SALT = "19839a8b100450a085639f4555c20daaa7440302159236527579004fe58dee70"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new" / "tenants.json"


def tenants(path, *arguments):
    return CliRunner().invoke(app, ["tenants", *arguments, "--file", str(path)])


def test_add_prints_only_a_key_and_stores_only_its_hash(path):
    first, second = (tenants(path, "add", "alice", *flags) for flags in (["--model", "m"], []))
    keys = [result.stdout.removesuffix("\n") for result in (first, second)]
    assert [read(path).owner(key) for key in [*keys, "kva_0", ""]] == ["alice", "alice", None, None]
    assert (stat.S_IMODE(path.stat().st_mode), read(path).tenants["alice"].models) == (0o600, ["m"])
    assert not any(key in path.read_text() for key in keys)
    assert [one.name for one in path.parent.iterdir()] == [path.name]


def test_keys_and_tenants_can_be_listed_and_removed(path):
    old, new = (tenants(path, "add", "alice").stdout.strip() for _ in range(2))
    listed, salt = tenants(path, "list").stdout, read(path).derive("alice", "salt", None)
    assert tenants(path, "remove", "alice", "--key", listed.split()[2]).exit_code == 0
    assert (read(path).owner(old), read(path).owner(new)) == (None, "alice")
    tenants(path, "remove", "alice")
    assert "no tenant" in tenants(path, "remove", "alice").stderr
    tenants(path, "add", "alice")
    assert read(path).derive("alice", "salt", None) != salt


def test_rotation_changes_the_salts_and_keeps_the_keys(path):
    key, before = tenants(path, "add", "alice").stdout.strip(), read(path)
    tenants(path, "rotate")
    assert read(path).owner(key) == "alice"
    assert read(path).derive("alice", "salt", None) != before.derive("alice", "salt", None)


def test_edits_at_the_same_time_lose_nothing(path):
    def add(number):
        with editing(path, create=True) as config:
            config.tenants[f"t{number}"] = Tenant([key_digest(str(number))])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add, range(16)))
    assert len(read(path).tenants) == 16


@pytest.mark.parametrize(
    "data",
    [
        VERSION_1.encode(),
        f"\r\n\r\n{VERSION_1}".replace("\n", "\r\n").encode("utf-8-sig"),
        VERSION_1.encode("utf-16"),
        VERSION_1.upper().replace("ALICE", "alice").replace('"M"', '"m"').encode(),
    ],
    ids=["clean", "BOM and CRLF", "UTF-16", "upper case"],
)
def test_version_1_opens_with_the_same_salts(tmp_path, data):
    (path := tmp_path / "tenants").write_bytes(data)
    config = read(path)
    assert (config.owner("k"), config.tenants["alice"].max_in_flight) == ("alice", 2)
    assert config.derive("alice", "salt", None) == SALT


@pytest.mark.parametrize(
    ("change", "says"),
    [
        (lambda text: text[:-3], "line 3"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "newer kvatlas"),
        (
            lambda text: text.replace("max_in_flight", "max_inflight"),
            "unknown field `max_inflight`",
        ),
        (lambda text: text.replace('"ab', '"'), "64 hex digits"),
        (
            lambda text: text.replace('"tenants": {', '"tenants": {"alice": {"keys": []},'),
            "'alice' is given twice",
        ),
        (
            lambda text: text.replace(
                '"tenants": {', f'"tenants": {{"bob": {{"keys": ["{key_digest("k")}"]}},'
            ),
            "same key",
        ),
        (lambda text: text.replace('"tenants": {', '"tenants": {"1": {"keys": []},'), "same id"),
        (lambda text: text.replace("alice", "a\\nb"), "name"),
    ],
)
def test_a_bad_edit_is_explained_and_loses_nothing(tmp_path, caplog, change, says):
    (path := tmp_path / "tenants").write_text(VERSION_1)
    watched = TenantFile(path)
    path.write_text(bad := change(VERSION_1))
    watched.refresh()
    assert (watched.config.owner("k"), says in caplog.text, "abab" in caplog.text) == (
        "alice",
        True,
        False,
    )
    result = tenants(path, "add", "carol")
    assert (result.exit_code, result.stdout, path.read_text()) == (1, "", bad)
    path.write_text(json.dumps({**json.loads(VERSION_1), "tenants": {}}))
    watched.refresh()
    assert (watched.config.owner("k"), watched.problem) == (None, None)
