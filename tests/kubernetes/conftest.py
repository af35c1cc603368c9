"""A namespace on a real API server, which has no nodes. docs/development.md says how to run one."""

import json
import secrets
from pathlib import Path

import pytest
import yaml
from lightkube import Client, KubeConfig, codecs
from lightkube.generic_resource import create_namespaced_resource
from lightkube.models.authentication_v1 import TokenRequestSpec
from lightkube.models.meta_v1 import ObjectMeta
from lightkube.resources.core_v1 import Pod, ServiceAccount
from lightkube.types import PatchType

from tests.support.chart import CHART, Release, helm

InferencePool = create_namespaced_resource(
    "inference.networking.k8s.io", "v1", "InferencePool", "inferencepools"
)


class Namespace:
    """Plays the kubelet's part for the Pods of one namespace."""

    def __init__(self, kubeconfig, folder):
        self.name = f"test-{secrets.token_hex(4)}"
        self.client = Client(KubeConfig.from_file(kubeconfig), namespace=self.name)
        self.create("v1", "Namespace", self.name)
        self._admin_config = Path(kubeconfig)
        self._folder = folder

    def create(self, version, kind, name, labels=None, **fields):
        metadata = {"name": name, "labels": labels}
        whole = {"apiVersion": version, "kind": kind, "metadata": metadata, **fields}
        self.client.create(codecs.from_dict(whole))

    def add_pod(self, name, ip, labels=None):
        spec = {"nodeName": "node", "containers": [{"name": "engine", "image": "engine"}]}
        spec["serviceAccountName"] = "kvatlas"
        self.create("v1", "Pod", name, {"app": "kvatlas-worker", **(labels or {})}, spec=spec)
        self.set_ready(name, True, podIP=ip, podIPs=[{"ip": ip}])

    def set_ready(self, name, is_ready, **status):
        conditions = [{"type": "Ready", "status": str(is_ready)}]
        patch = {"status": {"phase": "Running", "conditions": conditions, **status}}
        self.client.patch(Pod.Status, name, patch, patch_type=PatchType.MERGE)

    def terminate(self, name):
        self.client.delete(Pod, name)

    def remove(self, name):
        self.client.delete(Pod, name, grace_period=0)

    def change_pool(self, spec):
        self.client.patch(InferencePool, "kvatlas", {"spec": spec}, patch_type=PatchType.MERGE)

    def install(self, **values):
        """Install the chart, or upgrade it, and return the release as the server has taken it."""
        where = f"--kubeconfig={self._admin_config}", f"--namespace={self.name}"
        output = helm("upgrade", "--install", "kvatlas", CHART, "-ojson", *where, values=values)
        return Release(json.loads(output)["manifest"])

    def account_config(self, server=None):
        """Write a kubeconfig with a new token of the chart's service account, and return it."""
        request = ServiceAccount.Token(metadata=ObjectMeta(), spec=TokenRequestSpec(audiences=[]))
        token = self.client.create(request, name="kvatlas").status.token
        config = yaml.safe_load(self._admin_config.read_text())
        config["users"][0]["user"] = {"token": token}
        config["contexts"][0]["context"]["namespace"] = self.name
        if server is not None:
            config["clusters"][0]["cluster"]["server"] = server
        path = self._folder / "kubeconfig"
        path.write_text(json.dumps(config))
        return path


@pytest.fixture
def kube(pytestconfig, tmp_path):
    kubeconfig = pytestconfig.getoption("--kubeconfig")
    if kubeconfig is None:
        pytest.skip("needs a Kubernetes API server: --kubeconfig=FILE")
    namespace = Namespace(kubeconfig, tmp_path)
    yield namespace
    namespace.client.close()
