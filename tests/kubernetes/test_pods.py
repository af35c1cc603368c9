"""Which workers Pods stand for, and the flags that select them. These tests need no API server."""

import pytest
from lightkube.resources.core_v1 import Pod
from typer.testing import CliRunner

from kvatlas.cli import app
from kvatlas.fleet.kubernetes.pods import ACTIVE_PORTS, PodFacts, workers_of

DELETED = {"deletionTimestamp": "2026-01-01T00:00:00Z"}


def pod(name, ip="10.0.0.1", ready="True", phase="Running", **metadata):
    status = {"phase": phase, "podIP": ip, "conditions": [{"type": "Ready", "status": ready}]}
    whole = {"metadata": {"name": name, "uid": f"uid-{name}", **metadata}, "status": status}
    return PodFacts.of(Pod.from_dict(whole))


def test_a_pod_counts_while_it_is_ready_or_still_running_its_last_requests():
    assert pod("a")
    assert pod("a", ready="False", **DELETED)
    assert not any(
        [pod("a", ready="False"), pod("a", ip=None), pod("a", phase="Failed", **DELETED)]
    )


def test_each_active_port_is_a_worker_with_the_pods_role_and_options():
    pods = [
        pod("a", labels={"llm-d.ai/role": "prefill"}, annotations={ACTIVE_PORTS: "8001, 9"}),
        pod("b", "fd00::1", labels={"llm-d.ai/role": "an-unknown-role"}),
    ]
    specs = workers_of(pods, [8000, 8001], "recover=http://{ip}:1{port}/{name}").specs
    assert [(spec.url, spec.role, spec.recover) for spec in specs] == [
        ("http://10.0.0.1:8001", "prefill", "http://10.0.0.1:18001/a"),
        ("http://[fd00::1]:8000", None, "http://[fd00::1]:18000/b"),
        ("http://[fd00::1]:8001", None, "http://[fd00::1]:18001/b"),
    ]


def test_a_new_pod_takes_over_the_address_of_one_that_terminates():
    old = pod("old", **DELETED)
    assert workers_of([old], [1], "").terminating == {"http://10.0.0.1:1"}
    [spec], terminating = workers_of([old, pod("young")], [1], "")
    assert (spec.instance, terminating) == ("uid-young", set())


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--inference-pool=a/b/c"], "NAMESPACE/NAME"),
        (["--inference-pool=a/b", "--pod-port=1"], "its own labels"),
        (["--pod-selector=app in (a)"], "LABEL=VALUE"),
        (["--pod-selector="], "LABEL=VALUE"),
        (["--pod-selector=a=b", "--pod-options=colour=red"], "expected events="),
        (["--kubeconfig=file"], "need it or --pod-selector"),
        (["--pod-selector=a=b", "--kubeconfig=/no/such/file"], "file not found"),
    ],
    ids=str,
)
def test_a_mistake_in_the_flags_is_named(flags, cause):
    result = CliRunner().invoke(app, ["serve", "--port=0", "--admin-port=0", *flags])
    assert result.exit_code
    assert cause in " ".join(result.output.split())
