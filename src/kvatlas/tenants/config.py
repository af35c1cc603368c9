"""The tenants, their keys, and what is derived for them from the secret."""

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

VERSION = 1
NAME = re.compile(r"\w[\w.@-]{0,63}")

_Digest = Annotated[str, Meta(pattern=r"^[0-9a-fA-F]{64}\Z")]


class Tenant(Struct, forbid_unknown_fields=True):
    keys: list[_Digest]
    """The SHA-256 of each."""
    id: str = ""
    """Its salts come from this, or else from its name. A namesake thus inherits no cache."""
    models: list[str] | None = None
    adapters: list[str] | None = None
    """For both, None allows all."""
    max_in_flight: Annotated[int, Meta(ge=1)] | None = None


class _File(Struct, forbid_unknown_fields=True):
    version: int
    secret: _Digest
    tenants: dict[str, Tenant]


def key_digest(key: str) -> str:
    """Keys are random, so a fast hash is enough."""
    return hashlib.sha256(key.encode("utf-8", "surrogateescape")).hexdigest()


class TenantConfig:
    """Raises ValueError if two tenants could be taken for each other."""

    def __init__(self, tenants: dict[str, Tenant] | None = None, secret: str | None = None) -> None:
        self.tenants, self.secret = tenants or {}, secret or secrets.token_hex(32)
        self._by_prefix: dict[str, tuple[str, str]] = {}
        owners: dict[str, str] = {}
        for name, tenant in self.tenants.items():
            if not NAME.fullmatch(name):
                raise ValueError(
                    f"a tenant's name must be 1 to 64 letters, digits and _.@-, not {name[:80]!r}"
                )
            if (other := owners.setdefault(self.identity(name), name)) != name:
                raise ValueError(f"the tenants {other} and {name} have the same id")
            for digest in map(str.lower, tenant.keys):
                if (other := self._by_prefix.setdefault(digest[:16], (digest, name))[1]) != name:
                    raise ValueError(f"the tenants {other} and {name} have the same key")

    @classmethod
    def parse(cls, data: bytes) -> "TenantConfig":
        """Raises ValueError, whose text quotes no secret."""
        try:
            fields = _lowered(json.loads(data, object_pairs_hook=_once))
            if isinstance(fields, dict) and isinstance(fields.get("tenants"), dict):
                fields["tenants"] = {name: _lowered(one) for name, one in fields["tenants"].items()}
            if isinstance(fields, dict) and fields.get("version", VERSION) != VERSION:
                raise ValueError(
                    f"its version is not {VERSION}; a newer kvatlas may have written it"
                )
            file = msgspec.convert(fields, _File)
        except json.JSONDecodeError as error:
            raise ValueError(f"line {error.lineno}, column {error.colno}: {error.msg}") from None
        except (UnicodeError, RecursionError):
            raise ValueError("it is not JSON in UTF-8") from None
        except msgspec.ValidationError as error:
            raise ValueError(
                re.sub("`str` matching regex '.*'", "64 hex digits", str(error))
            ) from None
        return cls(file.tenants, file.secret)

    def __bytes__(self) -> bytes:
        return (
            msgspec.json.format(msgspec.json.encode(_File(VERSION, self.secret, self.tenants)))
            + b"\n"
        )

    def identity(self, name: str) -> str:
        return self.tenants[name].id or name

    def owner(self, key: str) -> str | None:
        """The name of the tenant that has this key."""
        digest = key_digest(key)
        stored, name = self._by_prefix.get(digest[:16], ("", None))
        return name if hmac.compare_digest(stored, digest) else None

    def derive(self, name: str, purpose: str, given: str | None) -> str:
        """64 hex digits that no other tenant can arrive at, whatever it gives."""
        message = tagged(self.identity(name)) + tagged(purpose) + tagged(given)
        return hmac.digest(bytes.fromhex(self.secret), message, "sha256").hex()


def _once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        seen = Counter(name for name, _ in pairs)
        raise ValueError(f"{seen.most_common(1)[0][0][:80]!r} is given twice")
    return found


def _lowered(value: Any) -> Any:
    return _once([(k.lower(), v) for k, v in value.items()]) if isinstance(value, dict) else value
