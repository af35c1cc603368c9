"""Writes the requests that reproduce a finding as shell commands."""

import json
import shlex
from collections.abc import Sequence
from typing import Any, NamedTuple

from kvatlas.probing.variants import Body


class AuditClient(NamedTuple):
    """How the audit has called its server. It holds no key and no header's value."""

    url: str
    key_count: int
    header_names: Sequence[str]
    """The headers that the user added to every request."""

    def request(self, name: str, path: str, body: Body, key: int = 0) -> dict[str, Any]:
        """Return a request as the JSON report has it. `name` says which part it plays."""
        key_number = key + 1 if self.key_count else None
        return {"caller": name, "key": key_number, "path": path, "body": body}

    def curl_command(self, request: dict[str, Any]) -> str:
        words = ["curl -s", shlex.quote(self.url + request["path"])]
        words.append("-H 'content-type: application/json'")
        if request["key"]:
            words.append(f'-H "authorization: Bearer $KEY_{request["key"]}"')
        words += [f"-H '{name}: AS_GIVEN'" for name in self.header_names]
        words += ["-d", shlex.quote(json.dumps(request["body"]))]
        return f"  {' '.join(words)}  # {request['caller']}"
