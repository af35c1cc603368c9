"""The alert rules, the Grafana dashboard and the autoscaling query, on a real Prometheus."""

import json
import re
import subprocess
from pathlib import Path

import yaml

from kvatlas.gateway.settings import IntegrityMode
from kvatlas.tenants.file import TenantFile
from tests.support.chart import CHART
from tests.support.net import free_port, until
from tests.support.programs import ROOT, Valkey, program, server
from tests.support.tenants import add_tenant

RULES = CHART / "files/alerts.yaml"
UNIT_TESTS = Path(__file__).with_name("alerts.yaml")


def rules():
    return yaml.safe_load(RULES.read_text())["groups"][0]["rules"]


def test_every_rule_passes_its_unit_test_and_is_documented():
    subprocess.run([program("promtool"), "check", "rules", RULES], check=True)
    subprocess.run([program("promtool"), "test", "rules", UNIT_TESTS], check=True)
    for rule in rules():
        assert f"alertname: {rule['alert']}\n" in UNIT_TESTS.read_text()
        assert f"`{rule['alert']}`" in (ROOT / "docs/monitoring.md").read_text()


async def test_the_rules_name_only_metrics_that_a_gateway_has(cluster, tmp_path):
    alice = add_tenant(tmp_path / "tenants", "alice")
    with Valkey() as valkey:
        settings = {"tenants": TenantFile(tmp_path / "tenants"), "shared_state": valkey.url}
        settings["integrity_check"] = IntegrityMode.REPORT
        gateway = await cluster.gateway(await cluster.engine(), **settings)
        await gateway.ask(headers=alice, prompt="a")
        await gateway.every_worker(lambda worker: worker["integrity"])
        page = await (await gateway.session.get(f"{gateway.admin}/metrics")).text()
    names = {name for rule in rules() for name in re.findall(r"kvatlas_\w+", rule["expr"])}
    assert names <= set(re.findall(r"(?m)^\w+", page))


async def test_every_query_returns_data_from_a_prometheus_that_scrapes_a_gateway(cluster, tmp_path):
    gateway = await cluster.gateway(await cluster.engine())
    targets = [{"targets": [gateway.admin.removeprefix("http://")]}]
    job = {"job_name": "kvatlas", "scrape_interval": "1s", "static_configs": targets}
    (tmp_path / "config").write_text(json.dumps({"scrape_configs": [job]}))
    port = free_port()
    flags = [f"--config.file={tmp_path}/config", f"--storage.tsdb.path={tmp_path}/data"]
    flags += [f"--web.listen-address=127.0.0.1:{port}"]
    await cluster.enter(server([program("prometheus"), *flags], port))
    panels = json.loads((CHART / "files/grafana.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    [recipe] = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/monitoring.md").read_text(), re.S)
    queries.append(yaml.safe_load(recipe)["spec"]["triggers"][0]["metadata"]["query"])

    for query in queries:

        async def has_data(query=query):
            body = {"prompt": list(range(100)), "stream": True}
            async with gateway.post(json=body) as response:
                await response.read()
            text = query.replace("$job", ".*").replace("$__rate_interval", "1m")
            url = f"http://127.0.0.1:{port}/api/v1/query"
            async with gateway.session.get(url, params={"query": text}) as response:
                assert response.status in (200, 503), await response.text()
                series = (await response.json())["data"]["result"] if response.ok else []
            return any(one["value"][1] != "NaN" for one in series)

        await until(has_data, 30)
