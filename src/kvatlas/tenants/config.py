"""The contents of a tenant file: the tenants, their keys, and the secret behind their salts."""

import hashlib
import hmac
import json
import re
import secrets
from collections import Counter
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from kvatlas.keys.own import tagged
from kvatlas.routing.admission.limits import Priority

VERSION = 1
MIN_WEIGHT = 0.001
MAX_WEIGHT = 1e6
MAX_ALLOWANCE = 10**12

_ALWAYS_WRITTEN = ("keys", "id", "models", "adapters", "max_in_flight")
_HEADER_NAME = re.compile(r"[a-z0-9_-]{1,100}")
_SECRET_HEADERS = ("authorization", "cookie", "proxy-authorization", "x-api-key")
_NAME = re.compile(r"\w[\w.@-]{0,63}")
_LOOKUP_DIGITS = 16
"""A key is looked up by the start of its hash. The whole hash is then compared in constant time."""

_Hex64 = Annotated[str, Meta(pattern=r"^[0-9a-fA-F]{64}\Z")]
_Allowance = Annotated[int, Meta(ge=1, le=MAX_ALLOWANCE)]


class Tenant(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """One tenant's keys and limits, as the file stores them.

    The fields from `priority` on are written only if they are set, so that replicas of an earlier
    release can still read a file that does not use them.
    """

    keys: list[_Hex64]
    """The SHA-256 hash of each of the tenant's API keys."""
    id: str = ""
    """The tenant's salts are derived from this id, or from the tenant's name if the id is empty.

    A later tenant with the same name gets another id, and so inherits no cache.
    """
    models: list[str] | None = None
    """The models that the tenant may use. None allows all."""
    adapters: list[str] | None = None
    """The LoRA adapters that the tenant may use. None allows all."""
    max_in_flight: Annotated[int, Meta(ge=1)] | None = None
    priority: Priority = Priority.NORMAL
    """The priority of the tenant's requests, unless a header lowers it."""
    weight: Annotated[float, Meta(ge=MIN_WEIGHT, le=MAX_WEIGHT)] = 1.0
    requests_per_minute: _Allowance | None = None
    tokens_per_minute: _Allowance | None = None
    tenant_header: str | None = None
    """The header in which this tenant, which is a trusted proxy, names a tenant of its own."""

    def __post_init__(self) -> None:
        if self.tenant_header is not None:
            self.tenant_header = checked_tenant_header(self.tenant_header)


def checked_tenant_header(name: str) -> str:
    """Return a header's name in lower case. Raise ValueError if it cannot name tenants."""
    name = name.strip().lower()
    if not _HEADER_NAME.fullmatch(name):
        raise ValueError(f"a header's name has only letters, digits, - and _, unlike {name[:80]!r}")
    if name in _SECRET_HEADERS:
        raise ValueError(f"{name} holds secrets, and tenants' names are shown in metrics and logs")
    return name


class _TenantDocument(Struct, forbid_unknown_fields=True):
    version: int
    secret: _Hex64
    tenants: dict[str, Tenant]


def key_digest(key: str) -> str:
    """Return the hash under which a key is stored. Keys are random, so a fast hash is enough."""
    return hashlib.sha256(key.encode("utf-8", "surrogateescape")).hexdigest()


class TenantConfig:
    """The tenants by name, and the secret from which their salts and ids are derived.

    The constructor raises ValueError if a name is invalid, or if two tenants share an id or a key.
    """

    def __init__(self, tenants: dict[str, Tenant] | None = None, secret: str | None = None) -> None:
        self.tenants = tenants or {}
        self.secret = secret or secrets.token_hex(32)
        self._keys_by_prefix: dict[str, tuple[str, str]] = {}
        """Each key's whole hash and its tenant's name, by the start of the hash."""
        names_by_identity: dict[str, str] = {}
        for name, tenant in self.tenants.items():
            if not _NAME.fullmatch(name):
                raise ValueError(
                    f"a tenant's name must be 1 to 64 letters, digits and _.@-, not {name[:80]!r}"
                )
            other = names_by_identity.setdefault(self.identity(name), name)
            if other != name:
                raise ValueError(f"the tenants {other} and {name} have the same id")
            for digest in map(str.lower, tenant.keys):
                _, other = self._keys_by_prefix.setdefault(digest[:_LOOKUP_DIGITS], (digest, name))
                if other != name:
                    raise ValueError(f"the tenants {other} and {name} have the same key")

    @classmethod
    def parse(cls, data: bytes) -> "TenantConfig":
        """Read a tenant file's bytes. Raise ValueError with a message that quotes no secret."""
        try:
            fields = _lowercase_fields(json.loads(data, object_pairs_hook=_without_duplicates))
            if isinstance(fields, dict):
                _check_version(fields.get("version", VERSION))
                tenants = fields.get("tenants")
                if isinstance(tenants, dict):
                    fields["tenants"] = {
                        name: _normalized_tenant(tenants[name]) for name in tenants
                    }
            document = msgspec.convert(fields, _TenantDocument)
        except json.JSONDecodeError as error:
            raise ValueError(f"line {error.lineno}, column {error.colno}: {error.msg}") from None
        except (UnicodeError, RecursionError):
            raise ValueError("the file is not JSON in UTF-8") from None
        except msgspec.ValidationError as error:
            message = re.sub("`str` matching regex '.*'", "64 hex digits", str(error))
            raise ValueError(message) from None
        return cls(document.tenants, document.secret)

    def __bytes__(self) -> bytes:
        tenants = {
            name: {field: getattr(tenant, field) for field in _ALWAYS_WRITTEN}
            | msgspec.to_builtins(tenant)
            for name, tenant in self.tenants.items()
        }
        document = {"version": VERSION, "secret": self.secret, "tenants": tenants}
        return msgspec.json.format(msgspec.json.encode(document)) + b"\n"

    def identity(self, name: str) -> str:
        """Return the text that stands for a tenant in derived values."""
        return self.tenants[name].id or name

    def tenant_of_key(self, key: str) -> str | None:
        """Return the name of the tenant that has this API key, or None."""
        digest = key_digest(key)
        stored, name = self._keys_by_prefix.get(digest[:_LOOKUP_DIGITS], ("", None))
        return name if hmac.compare_digest(stored, digest) else None

    def derive(self, name: str, purpose: str, given: str | None, named: str | None = None) -> str:
        """Return 64 hex digits to replace a value, such as a salt, that a tenant has `given`.

        No other tenant can arrive at the same digits, whatever value it gives. `named` is the
        tenant that this one has named in its trusted header.
        """
        message = tagged(self.identity(name)) + tagged(purpose) + tagged(given)
        if named is not None:
            message += tagged(named)
        return hmac.digest(bytes.fromhex(self.secret), message, "sha256").hex()


def _check_version(version: object) -> None:
    if isinstance(version, int) and version > VERSION:
        raise ValueError(f"the file's version is above {VERSION}, so it needs a newer kvatlas")
    if version != VERSION:
        raise ValueError(f"version must be the number {VERSION}, without quotes")


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Make a JSON object's dict. Raise ValueError if the object repeats a name."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        [(repeated, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"{repeated[:80]!r} is given twice")
    return fields


def _normalized_tenant(value: Any) -> Any:
    fields = _lowercase_fields(value)
    if isinstance(fields, dict) and isinstance(fields.get("priority"), str):
        priority = fields["priority"] = fields["priority"].strip().lower()
        if priority not in list(Priority):
            raise ValueError(f"a priority must be low, normal or high, not {priority[:80]!r}")
    return fields


def _lowercase_fields(value: Any) -> Any:
    """Put an object's field names in lower case. Any other value is returned as it is."""
    if not isinstance(value, dict):
        return value
    return _without_duplicates([(name.lower(), field) for name, field in value.items()])
