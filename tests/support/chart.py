"""Rendering the Helm chart, and running what it renders as plain processes."""

import base64
import json
import os
import subprocess
import sys

import yaml

from tests.support.net import free_port
from tests.support.programs import ROOT, program, server

CHART = ROOT / "deploy/helm/kvatlas"


def helm(*arguments, values=None):
    command = [program("helm"), *map(str, arguments), "--values=-"]
    result = subprocess.run(command, input=json.dumps(values or {}), capture_output=True, text=True)
    if result.returncode:
        raise ValueError(result.stderr)
    return result.stdout


class Release:
    """The objects of one release, by their kind and name."""

    def __init__(self, manifest):
        objects = filter(None, yaml.safe_load_all(manifest))
        self.objects = {(one["kind"], one["metadata"]["name"]): one for one in objects}
        self.pod = self.objects["Deployment", "kvatlas"]["spec"]["template"]["spec"]
        [self.gateway] = self.pod["containers"]

    @classmethod
    def render(cls, **values):
        return cls(helm("template", "kvatlas", CHART, values=values))

    def mount(self, folder, secrets):
        """Write the Pod's volumes under a folder, and return a function that points paths there.

        `secrets` has the files of each Secret that the chart does not make.
        """

        def relocated(text):
            return text.replace("/etc/kvatlas", f"{folder}/etc/kvatlas")

        for volume in self.pod["volumes"]:
            files = {}
            if "configMap" in volume:
                files = self.objects["ConfigMap", volume["configMap"]["name"]]["data"]
            elif "secret" in volume:
                name = volume["secret"]["secretName"]
                files = secrets.get(name) or self.secret(name)
            mounts = {one["name"]: one["mountPath"] for one in self.gateway["volumeMounts"]}
            for file_name, text in files.items():
                path = folder / mounts[volume["name"]].lstrip("/") / file_name
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(relocated(text))
        return relocated

    def secret(self, name):
        data = self.objects["Secret", name]["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    async def run(self, cluster, folder, ports, kubeconfig, secrets):
        """Start the Pod's containers as processes, with a kubeconfig for its service account."""
        relocated = self.mount(folder, secrets)
        for sidecar in self.pod.get("initContainers", ()):
            name, *arguments = map(relocated, sidecar["command"])
            await cluster.enter(server([program(name), *arguments], ports["http"]))
        variables = {"KVATLAS_TOKEN": self.secret("kvatlas")["token"]}
        variables["KVATLAS_SERVE_KUBECONFIG"] = str(kubeconfig)
        command = [sys.executable, "-m", "kvatlas", *map(relocated, self.gateway["args"])]
        await cluster.enter(server(command, ports["admin"], env=os.environ | variables))


def on_loopback():
    """Return the values with which the Pod's processes bind free ports of this machine."""
    ports = {name: free_port() for name in ("http", "admin", "picker", "loopback")}
    return {"bindAddress": "127.0.0.1", "ports": ports}
