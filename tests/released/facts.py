"""Turn what a server answers into lines of text that two releases can be compared by."""

from collections import defaultdict

from prometheus_client.parser import text_string_to_metric_families

_HEADERS_WITH_FIXED_VALUES = {"allow", "www-authenticate", "x-content-type-options"}
_HEADERS = {"cache-control", "content-security-policy", "retry-after", "x-request-id"}
_FIELDS_WITH_VARYING_KEYS = {"body", "missed_tokens"}
_LABELS_WITH_FIXED_VALUES = {"cause", "outcome", "status_class", "verdict"}


class Facts:
    """Lines of text, grouped in titled sections. A later release may only add lines."""

    def __init__(self):
        self._sections = defaultdict(set)

    def as_json(self):
        return {title: sorted(lines) for title, lines in sorted(self._sections.items())}

    def add(self, section, line):
        self._sections[section].add(line)

    def route(self, server, port, method, path, body=None, *, shown=None, **options):
        """Send a request, note its status and headers, and return the reply.

        `shown` replaces a path that differs from run to run.
        """
        reply = port.send(method, path, body, **options)
        route = f"{method} {shown or path.partition('?')[0]}"
        self.add(f"{server}: routes", f"{route} -> {reply.status}")
        self._headers(server, route, reply)
        return reply

    def error(self, server, cause, reply):
        """Note the status, code, shape and headers of an error."""
        is_json = "json" in reply.headers.get("content-type", "")
        error = reply.json()["error"] if is_json else None
        if isinstance(error, dict):
            shape = f"{error['code']}, type {error['type']}, param {error['param']}"
            self.fields(f"{server}: fields of an error", reply.json())
        else:
            shape = '{"error": text}' if is_json else "without JSON"
        self.add(f"{server}: errors", f"{cause} -> {reply.status} {shape}")
        self._headers(server, cause, reply)

    def fields(self, section, value, path=""):
        """Note the path of every field in a JSON value. A list's items share the path `[]`."""
        if isinstance(value, list):
            for item in value:
                self.fields(section, item, f"{path}[]")
        elif isinstance(value, dict):
            for name, item in value.items():
                field = f"{path}.{name}".lstrip(".")
                self.add(section, field)
                if name not in _FIELDS_WITH_VARYING_KEYS:
                    self.fields(section, item, field)

    def metrics(self, server, text):
        """Note the name, type and label names of each series, and the values of some labels."""
        section = f"{server}: metrics"
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                if sample.name.startswith("process_") or sample.name.endswith("_created"):
                    continue  # These come from the Prometheus client.
                labels = sorted(sample.labels)
                if sample.name.endswith("_info"):  # Its labels are settings, which may be added to.
                    for label in labels:
                        self.add(section, f"{sample.name} has the label {label}")
                    continue
                self.add(section, f"{sample.name}{{{','.join(labels)}}} {family.type}")
                for label in _LABELS_WITH_FIXED_VALUES.intersection(labels):
                    self.add(section, f"{sample.name} has {label}={sample.labels[label]}")

    def _headers(self, server, occasion, reply):
        for name, value in reply.headers.items():
            if name in _HEADERS_WITH_FIXED_VALUES:
                self.add(f"{server}: headers", f"{occasion}: {name}: {value}")
            elif name == "content-type":
                self.add(f"{server}: headers", f"{occasion}: {name}: {value.partition(';')[0]}")
            elif name in _HEADERS or name.startswith("x-kvatlas-"):
                self.add(f"{server}: headers", f"{occasion}: {name}")
