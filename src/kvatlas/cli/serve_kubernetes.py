"""The options of `kvatlas serve` that find workers in Kubernetes."""

import re
from pathlib import Path
from typing import Annotated

import typer

from kvatlas.cli.common import split_commas
from kvatlas.fleet.settings import PodSource, pod_worker
from kvatlas.web.extras import missing_extra

DEFAULT_PORT = 8000

_NAME = r"[a-z0-9][a-z0-9.-]{0,252}"
_POOL = re.compile(rf"(?:({_NAME})/)?({_NAME})")
_LABEL = re.compile(r"([\w./-]+)\s*==?\s*([\w.-]*)", re.ASCII)

InferencePool = Annotated[
    str | None,
    typer.Option(
        metavar="[NAMESPACE/]NAME", help="The workers are the Pods of this InferencePool."
    ),
]
PodSelector = Annotated[
    str | None,
    typer.Option(metavar="LABEL=VALUE,...", help="The workers are the Pods with these labels."),
]
PodPorts = Annotated[
    list[int] | None,
    typer.Option(
        min=1,
        max=65535,
        help=f"A port on which each Pod has a worker. Repeatable.  [default: {DEFAULT_PORT}]",
    ),
]
PodOptions = Annotated[
    str,
    typer.Option(
        metavar="OPTION=VALUE,...",
        show_default=False,
        help="Options as for --worker, in which {ip}, {port} and {name} are those of each Pod.",
    ),
]
Namespace = Annotated[
    str | None, typer.Option(help="The namespace of the Pods.  [default: the gateway's own]")
]
Kubeconfig = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="How to reach the API server. A Pod needs no such file."),
]


def pod_source(
    pool: str | None,
    selector: str | None,
    ports: list[int] | None,
    options: str,
    namespace: str | None,
    kubeconfig: Path | None,
    *,
    must_fail_closed: bool,
) -> PodSource | None:
    """Return the Pods that the flags describe, or None if they describe none."""
    if pool is None and selector is None:
        if ports or options or namespace or kubeconfig:
            message = "the other flags for Kubernetes need it or --pod-selector"
            raise typer.BadParameter(message, param_hint="--inference-pool")
        return None
    flag = "--pod-selector" if pool is None else "--inference-pool"
    if pool is not None and (selector is not None or ports):
        message = "the pool names its own labels and ports; leave out --pod-selector and --pod-port"
        raise typer.BadParameter(message, param_hint=flag)
    if problem := missing_extra("kubernetes", "finding Pods"):
        raise typer.BadParameter(problem, param_hint=flag)
    try:
        pod_worker(options, "name", "127.0.0.1", DEFAULT_PORT)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--pod-options") from None
    if namespace is not None and not re.fullmatch(_NAME, namespace):
        raise typer.BadParameter(f"{namespace!r} is no namespace", param_hint="--namespace")
    if pool is not None:
        parts = _POOL.fullmatch(pool.strip())
        if parts is None:
            message = f"expected NAMESPACE/NAME in lower case, not {pool!r}"
            raise typer.BadParameter(message, param_hint=flag)
        namespace = parts[1] or namespace
        pool = parts[2]
    return PodSource(
        namespace=namespace,
        pool=pool,
        labels={} if selector is None else _read_labels(selector),
        ports=list(dict.fromkeys(ports or [DEFAULT_PORT])),
        options=options,
        kubeconfig=kubeconfig,
        must_fail_closed=must_fail_closed,
    )


def _read_labels(selector: str) -> dict[str, str]:
    labels = {}
    for text in split_commas(selector) or [""]:
        label = _LABEL.fullmatch(text)
        if label is None or label[1] in labels:
            message = f"expected LABEL=VALUE, once for each label, not {text!r}"
            raise typer.BadParameter(message, param_hint="--pod-selector")
        labels[label[1]] = label[2]
    return labels
