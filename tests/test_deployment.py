"""The manifests' commands and configuration, as far as kvatlas can judge them."""

from pathlib import Path

import typer
import yaml

from kvatlas.cli import app
from kvatlas.fleet.settings import WorkerSpec

FOLDER = Path(__file__).parent.parent / "deploy/kubernetes"


def test_kvatlas_takes_what_the_manifests_give_it(tmp_path):
    names = yaml.safe_load((FOLDER / "kustomization.yaml").read_text())["resources"]
    found = [one for name in names for one in yaml.safe_load_all((FOLDER / name).read_text())]
    [files] = [one["data"] for one in found if one["kind"] == "ConfigMap"]
    (tmp_path / "kvatlas.toml").write_text(files["kvatlas.toml"])
    group, options = typer.main.get_command(app), {}
    for pod in (one["spec"]["template"]["spec"] for one in found if one["kind"] == "Deployment"):
        for container in pod["containers"] + pod.get("initContainers", []):
            if container["image"] == "kvatlas":
                name, *flags = (a.replace("/etc/kvatlas", str(tmp_path)) for a in container["args"])
                parent = group.make_context("kvatlas", [name])
                options[name] = group.commands[name].make_context(name, flags, parent).params
                assert "KVATLAS_TOKEN" in [variable["name"] for variable in container["env"]]
    [spec] = map(WorkerSpec.parse, options["serve"]["workers_dns"])
    [headless] = [one["metadata"]["name"] for one in found if one.get("spec", {}).get("clusterIP")]
    assert spec.recover == f"http://{headless}:{options['relay']['port']}"
