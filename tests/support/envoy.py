"""A real Envoy, with the configuration that the chart ships."""

import contextlib
import json

import yaml

from tests.support.net import free_port
from tests.support.programs import ROOT, program, server

CONFIG = ROOT / "deploy/helm/kvatlas/files/envoy.yaml"
TYPES = "type.googleapis.com/envoy.extensions"


class EnvoyConfig:
    """The shipped configuration, with names for the parts that tests change."""

    def __init__(self):
        self.whole = yaml.safe_load(CONFIG.read_text())
        [self.listener] = self.whole["static_resources"]["listeners"]
        self.workers, self.picker = self.whole["static_resources"]["clusters"]
        self.http = self.listener["filter_chains"][0]["filters"][0]["typed_config"]
        self.ext_proc = self.http["http_filters"][0]["typed_config"]
        self.route = self.http["route_config"]["virtual_hosts"][0]["routes"][0]["route"]

    def override_host(self, urls):
        """Make the workers a fixed cluster that follows the picker's metadata, as Istio's does."""
        key = "x-gateway-destination-endpoint"
        policies = f"{TYPES}.load_balancing_policies"
        round_robin = {"@type": f"{policies}.round_robin.v3.RoundRobin"}
        override = {
            "@type": f"{policies}.override_host.v3.OverrideHost",
            "override_host_sources": [{"metadata": {"key": "envoy.lb", "path": [{"key": key}]}}],
            "selected_host_key": {"key": "envoy.lb", "path": [{"key": f"{key}-served"}]},
            "fallback_policy": _policy("round_robin", round_robin),
        }
        del self.workers["lb_policy"], self.workers["original_dst_lb_config"]
        self.workers["type"] = "STATIC"
        self.workers["load_balancing_policy"] = _policy("override_host", override)
        self.workers["load_assignment"] = _endpoints("workers", urls)
        self.route["retry_policy"] = {"retry_on": "connect-failure", "num_retries": 2}
        self._share_metadata("envoy.lb")

    def hint_subset(self, value):
        metadata = {"x-gateway-destination-endpoint-subset": value}
        setter = {
            "@type": f"{TYPES}.filters.http.set_metadata.v3.Config",
            "metadata": [{"metadata_namespace": "envoy.lb.subset_hint", "value": metadata}],
        }
        self.http["http_filters"].insert(0, {"name": "subset", "typed_config": setter})
        self._share_metadata("envoy.lb.subset_hint")

    def speak_tls_to_picker(self):
        """Use TLS without checking the certificate, as gateways that are set up for llm-d do."""
        context = {"@type": f"{TYPES}.transport_sockets.tls.v3.UpstreamTlsContext"}
        context["common_tls_context"] = {"alpn_protocols": ["h2"]}
        self.picker["transport_socket"] = {"name": "tls", "typed_config": context}

    def _share_metadata(self, namespace):
        spaces = {"untyped": [namespace]}
        options = {"forwarding_namespaces": spaces, "receiving_namespaces": spaces}
        self.ext_proc["metadata_options"] = options


def _policy(name, config):
    return {"policies": [{"typed_extension_config": {"name": name, "typed_config": config}}]}


def _endpoints(cluster, addresses):
    ports = [int(address.rpartition(":")[2]) for address in addresses]
    sockets = [{"socket_address": {"address": "127.0.0.1", "port_value": port}} for port in ports]
    endpoints = [{"endpoint": {"address": socket}} for socket in sockets]
    return {"cluster_name": cluster, "endpoints": [{"lb_endpoints": endpoints}]}


@contextlib.asynccontextmanager
async def envoy(picker, response_bodies=True, edit=None):
    """Run Envoy before the picker at this address, and yield its URL. `edit` gets the config."""
    config = EnvoyConfig()
    port = config.listener["address"]["socket_address"]["port_value"] = free_port()
    config.picker["load_assignment"] = _endpoints("picker", [picker])
    if response_bodies:
        config.ext_proc["processing_mode"]["response_body_mode"] = "FULL_DUPLEX_STREAMED"
    if edit is not None:
        edit(config)
    command = [program("envoy"), "--disable-hot-restart", "--concurrency", 1, "-l", "warn"]
    async with server([*command, "--config-yaml", json.dumps(config.whole)], port):
        yield f"http://127.0.0.1:{port}"
