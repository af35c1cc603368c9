"""What the Helm chart renders. tests/kubernetes installs it, and runs its commands."""

import subprocess

import pytest
import typer

from kvatlas.cli import app
from kvatlas.fleet.settings import pod_worker
from kvatlas.gateway.app import limits_of
from kvatlas.gateway.settings import GatewaySettings
from kvatlas.web.reader import UploadBudget
from tests.support.chart import CHART, Release, helm
from tests.support.programs import ROOT, program

PLAIN = ROOT / "deploy/kubernetes"
TENANTS = {"keys": {"tenants.json": "{}"}}


def options_of(arguments):
    """Return the options as kvatlas reads them from a container's arguments."""
    name, *flags = arguments
    group = typer.main.get_command(app)
    return (
        group.commands[name].make_context(name, flags, group.make_context("kvatlas", [name])).params
    )


def serve_options(release, folder):
    return options_of(map(release.mount(folder, TENANTS), release.gateway["args"]))


@pytest.mark.parametrize("name", ["gateway", "network", "valkey", "workers"])
def test_the_plain_manifests_are_rendered_from_the_chart(name):
    flags = f"--values={PLAIN}/values.yaml", f"--show-only=templates/{name}.yaml"
    rendered = helm("template", "kvatlas", CHART, *flags)
    assert (PLAIN / f"{name}.yaml").read_text() == rendered, "run `make manifests`"


def test_the_gateway_finds_the_example_workers_and_their_relays(tmp_path):
    release = Release.render(exampleWorkers={"enabled": True})
    options = serve_options(release, tmp_path)
    workers = release.objects["Deployment", "kvatlas-workers"]["spec"]["template"]
    [relay] = workers["spec"]["initContainers"]
    assert [options["pod_selector"]] == list(map("=".join, workers["metadata"]["labels"].items()))
    spec = pod_worker(options["pod_options"], "pod", "10.0.0.1", options["pod_port"][0])
    assert spec.recover == f"http://10.0.0.1:{options_of(relay['args'])['port']}"


@pytest.mark.parametrize("mode", ["proxy", "sidecar", "picker"])
def test_each_mode_has_the_queue_and_its_tenants_and_fails_closed(tmp_path, mode):
    extra = {"policy": "lmetric", "model-alias": ['a"b=m'], "history": 1_000_000}
    release = Release.render(mode=mode, tenantsSecret="keys", options=extra)
    options = serve_options(release, tmp_path)
    assert options["queue_seconds"] == 60
    assert str(options["tenants"]).endswith("tenants.json")
    assert (options["model_alias"][0], options["history"]) == ('a"b=m', 1_000_000)
    assert (options["picker_port"] is None) == (options["host"] == "0.0.0.0") == (mode == "proxy")
    assert options["drain_seconds"] + 10 < release.pod["terminationGracePeriodSeconds"]
    rules = release.objects["Role", "kvatlas"]["rules"]
    assert {verb for rule in rules for verb in rule["verbs"]} == {"list", "watch"}
    if mode == "picker":
        pool = release.objects["InferencePool", options["inference_pool"]]["spec"]
        assert pool["endpointPickerRef"]["failureMode"] == "FailClose"
    if mode == "sidecar":
        config = tmp_path / "etc/kvatlas/envoy.yaml"
        assert "failure_mode_allow: false" in config.read_text()
        subprocess.run([program("envoy"), "--mode", "validate", "-c", config], check=True)


def test_the_picker_is_never_left_open(tmp_path):
    with pytest.raises(ValueError, match="proxies must name"):
        Release.render(mode="picker", networkPolicy={"proxies": []})
    without_policy = Release.render(mode="picker", networkPolicy={"enabled": False})
    assert not serve_options(without_policy, tmp_path)["insecure_picker"]


@pytest.mark.parametrize("body_mib", [16, 256])
def test_the_memory_limit_covers_what_the_gateway_lets_in(tmp_path, body_mib):
    release = Release.render(memory={"maxBodyMiB": body_mib}, processes=2)
    body_bytes = serve_options(release, tmp_path)["max_body_bytes"]
    bodies = 3 * limits_of(GatewaySettings(max_body_bytes=body_bytes)).body_bytes
    arriving = 2 * UploadBudget(body_bytes).free_bytes
    resources = release.gateway["resources"]
    usual, most = (
        int(resources[kind]["memory"].removesuffix("Mi")) for kind in ("requests", "limits")
    )
    assert 0 <= most - usual - ((bodies + arriving) >> 20) <= 500


def test_the_rules_and_the_dashboard_can_be_installed_with_the_chart():
    release = Release.render(monitoring={"prometheusOperator": True, "grafanaDashboard": True})
    assert release.objects["PrometheusRule", "kvatlas"]["spec"]["groups"][0]["rules"]
    dashboard = release.objects["ConfigMap", "kvatlas-dashboard"]["data"]["kvatlas.json"]
    assert dashboard.strip() == (CHART / "files/grafana.json").read_text().strip()
