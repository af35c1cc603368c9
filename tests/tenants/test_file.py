import json
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
from typer.testing import CliRunner

from kvatlas.cli import app
from kvatlas.tenants.config import Tenant, TenantConfig, key_digest
from kvatlas.tenants.file import TenantFile, editing, read
from tests.support.tenants import add_tenant

# A file of version 1 must open, and give the same salts, in every later release.
VERSION_1 = f"""{{"version": 1, "secret": "{"ab" * 32}", "tenants": {{
  "alice": {{"keys": ["{key_digest("k")}"], "id": "1",
    "models": ["m"], "adapters": [], "max_in_flight": 2}}}}}}
"""
SALT = "19839a8b100450a085639f4555c20daaa7440302159236527579004fe58dee70"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new" / "tenants.json"


def run_tenants(path, *arguments):
    return CliRunner().invoke(app, ["tenants", *arguments, "--file", str(path)])


def test_add_prints_only_a_key_and_stores_only_its_hash(path):
    first = run_tenants(path, "add", "alice", "--model", "m")
    second = run_tenants(path, "add", "alice")
    keys = [result.stdout.removesuffix("\n") for result in (first, second)]
    assert [read(path).tenant_of_key(key) for key in [*keys, "kva_0", ""]] == [
        "alice",
        "alice",
        None,
        None,
    ]
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert read(path).tenants["alice"].models == ["m"]
    assert not any(key in path.read_text() for key in keys)
    assert list(path.parent.iterdir()) == [path]


def test_keys_and_tenants_can_be_listed_and_removed(path):
    old, new = (run_tenants(path, "add", "alice").stdout.strip() for _ in range(2))
    listed = run_tenants(path, "list").stdout
    salt = read(path).derive("alice", "salt", None)
    assert run_tenants(path, "remove", "alice", "--key", listed.split()[2]).exit_code == 0
    assert (read(path).tenant_of_key(old), read(path).tenant_of_key(new)) == (None, "alice")
    run_tenants(path, "remove", "alice")
    assert "no tenant" in run_tenants(path, "remove", "alice").stderr
    run_tenants(path, "add", "alice")
    assert read(path).derive("alice", "salt", None) != salt


def test_rotation_changes_the_salts_and_keeps_the_keys(path):
    key = run_tenants(path, "add", "alice").stdout.strip()
    before = read(path)
    run_tenants(path, "rotate")
    assert read(path).tenant_of_key(key) == "alice"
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
    path = tmp_path / "tenants"
    path.write_bytes(data)
    config = read(path)
    assert config.tenant_of_key("k") == "alice"
    assert config.tenants["alice"].max_in_flight == 2
    assert config.derive("alice", "salt", None) == SALT


@pytest.mark.parametrize(
    ("change", "message"),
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
def test_a_bad_edit_is_explained_and_loses_nothing(tmp_path, caplog, change, message):
    path = tmp_path / "tenants"
    path.write_text(VERSION_1)
    watched = TenantFile(path)
    bad = change(VERSION_1)
    path.write_text(bad)
    watched.refresh()
    assert watched.config.tenant_of_key("k") == "alice"
    assert message in watched.problem
    assert message in caplog.text
    assert "abab" not in caplog.text

    result = run_tenants(path, "add", "carol")
    assert (result.exit_code, result.stdout) == (1, "")
    assert path.read_text() == bad

    path.write_text(json.dumps({**json.loads(VERSION_1), "tenants": {}}))
    watched.refresh()
    assert watched.config.tenant_of_key("k") is None
    assert watched.problem is None


@pytest.mark.parametrize("version", ['"1"', '"2"', "0", "1.5", "null", "[1]"])
def test_a_malformed_version_is_not_blamed_on_a_newer_kvatlas(version):
    text = VERSION_1.replace('"version": 1', f'"version": {version}')
    with pytest.raises(ValueError, match=r"^version must be the number 1, without quotes$"):
        TenantConfig.parse(text.encode())


def test_a_missing_file_is_logged_once_each_time_that_it_goes_missing(tmp_path, caplog):
    path = tmp_path / "tenants"
    path.write_text(VERSION_1)
    watched = TenantFile(path)
    for times_missing in (1, 2):
        path.unlink()
        watched.refresh()
        watched.refresh()
        assert caplog.text.count("No such file") == times_missing
        path.write_text(VERSION_1)
        watched.refresh()
        assert watched.problem is None


def test_flow_control_is_set_without_a_new_key_and_written_only_where_it_is_used(tmp_path):
    path = tmp_path / "tenants"
    for name in "alice", "bob":
        add_tenant(path, name)
    flags = ["--no-new-key", "--priority=low", "--weight=2.5", "--tokens-per-minute=9"]
    assert add_tenant(path, "bob", *flags) == {"authorization": "Bearer "}
    add_tenant(path, "bob", "--no-new-key", "--tokens-per-minute=0", "--requests-per-minute=5")
    alice, bob = json.loads(path.read_text())["tenants"].values()
    added = {name: bob[name] for name in bob.keys() - alice.keys()}
    assert added == {"priority": "low", "weight": 2.5, "requests_per_minute": 5}
    assert len(bob["keys"]) == 1
    assert (
        TenantConfig.parse(path.read_bytes().replace(b"low", b"LOW")).tenants["bob"].priority
        == "low"
    )


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("priority", "urgent", "low, normal or high"),
        ("weight", 0, "weight"),
        ("tokens_per_minute", 0, "tokens_per_minute"),
        ("tenant_header", "x user", "a header's name"),
        ("tenant_header", "Authorization", "holds secrets"),
    ],
)
def test_a_bad_setting_of_flow_control_is_named(field, value, cause):
    document = {"version": 1, "secret": "a" * 64, "tenants": {"alice": {"keys": [], field: value}}}
    with pytest.raises(ValueError, match=cause):
        TenantConfig.parse(json.dumps(document).encode())
