"""The files in tests/data/released open whole, and mean what they meant to the release."""

import contextlib
import json

import xxhash

from tests.released import meanings
from tests.released.driving import DATA, Gateway, read_json, run_command, wait_for
from tests.released.stand_in import StandIn
from tests.released.surveys import completion

DUMPS = read_json("dumps.expected.json")


def restricted(current, released):
    """Return a JSON value without the fields that have been added since the release."""
    if isinstance(current, dict) and isinstance(released, dict):
        return {
            name: restricted(value, released[name])
            for name, value in current.items()
            if name in released
        }
    if isinstance(current, list) and isinstance(released, list) and len(current) == len(released):
        return [*map(restricted, current, released)]
    return current


def test_a_tenant_file_gives_the_same_salts_and_permissions():
    """A changed salt would empty every tenant's cache, and split it between two releases."""
    released = read_json("tenants.expected.json")
    assert meanings.tenants(released["keys"], released["response_id"]) == released


def test_editing_a_tenant_file_keeps_all_that_was_in_it(tmp_path):
    released = read_json("tenants.json")
    path = tmp_path / "tenants.json"
    path.write_bytes((DATA / "tenants.json").read_bytes())
    run_command("tenants", "add", "carol", f"--file={path}")
    edited = json.loads(path.read_text())
    assert "carol" in edited["tenants"]
    assert restricted(edited, released) == released


def test_a_configuration_sets_the_same_options():
    assert meanings.configuration() == read_json("kvatlas.expected.json")


def test_a_trace_has_the_same_requests_and_reuse():
    assert meanings.trace() == read_json("trace.expected.json")


def test_explain_reads_every_field_of_a_request_log():
    lines = (DATA / "requests.jsonl").read_text().splitlines()
    released = [*map(json.loads, lines)]
    with StandIn("m") as admin_port:
        admin_port.pages["/requests"] = lambda _: released
        as_json = run_command("explain", "any", "--json", f"--admin={admin_port.url}")
        as_text = run_command("explain", "any", f"--admin={admin_port.url}")
    assert restricted([*map(json.loads, as_json.splitlines())], released) == released
    assert all(record["request_id"] in as_text for record in released)


def serve_released_journal(engine):
    """Let the stand-in answer /kv_recover as the released relay did."""
    dump = read_json("kv_recover_dump.json")
    journal = read_json("kv_recover_events.json")["Events"]

    def recover(query):
        if "start" not in query:
            return dump
        events = [
            one for one in journal["events"] if one["event"]["event_id"] >= int(query["start"])
        ]
        return {"Events": {**journal, "events": events}}

    engine.pages["/kv_recover"] = recover


def released_dump(engine):
    """Return the gateway's released dump, as it would be for a worker at the stand-in's URL."""

    def worker_id(url):
        return str(xxhash.xxh3_64_intdigest(url.encode()) >> 1)

    text = (DATA / "gateway_dump.json").read_text()
    assert worker_id(DUMPS["worker"]) in text
    return json.loads(text.replace(worker_id(DUMPS["worker"]), worker_id(engine.url)))


def assert_has_the_released_blocks(gateway, engine):
    wait_for(lambda: gateway.admin.get("/workers").json()[0]["listeners"][0]["blocks"])
    assert meanings.predictions(gateway) == DUMPS["predictions"]
    released = released_dump(engine)
    assert restricted(gateway.admin.get("/dump").json(), released) == released


def test_a_gateway_starts_warm_from_a_released_replicas_dump():
    with StandIn("m", adapters=["sql"]) as engine, StandIn("m") as peer:
        peer.pages["/dump"] = lambda _: released_dump(engine)
        flags = [f"--worker={engine.url},events={engine.events}", f"--peers={peer.url}"]
        with Gateway(*flags) as gateway:
            assert_has_the_released_blocks(gateway.ready(), engine)


def test_a_gateway_follows_a_workers_file_and_recovers_from_a_released_relays_dump(tmp_path):
    with contextlib.ExitStack() as stack:
        first = stack.enter_context(StandIn("m", adapters=["sql"]))
        second = stack.enter_context(StandIn("another"))
        serve_released_journal(first)
        template = (DATA / "workers.txt").read_text()
        path = tmp_path / "workers.txt"
        path.write_text(
            template.format(first=first.url, first_events=first.events, second=second.url)
        )
        gateway = stack.enter_context(Gateway(f"--workers-file={path}")).ready()

        assert_has_the_released_blocks(gateway, first)
        workers = gateway.admin.get("/workers").json()
        assert [worker["url"].rstrip("/") for worker in workers] == [first.url, second.url]
        assert gateway.post("/v1/completions", completion("another")).status == 200
        headers, _ = second.requests[-1]
        assert headers["authorization"] == "Bearer its-key"
