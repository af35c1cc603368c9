"""A server's TLS certificate, which is read again when its files change."""

import logging
import ssl
from pathlib import Path
from typing import NamedTuple

from kvatlas.warn_once import WarnOnce

_log = logging.getLogger(__name__)


class CertificateFiles(NamedTuple):
    """The paths of PEM files."""

    chain: Path
    key: Path
    client_authorities: Path | None = None
    """If this is given, clients must show a certificate that one of these has signed."""


class LoadedCertificate(NamedTuple):
    context: ssl.SSLContext
    chain: bytes
    key: bytes
    client_authorities: bytes | None


class ReloadingCertificate:
    """The constructor raises ValueError if the files are unusable. Later faults are only logged."""

    def __init__(self, files: CertificateFiles) -> None:
        self._files = files
        self._warnings = WarnOnce(_log, "keeping the certificate as it was: %s")
        self._versions = self._file_versions()
        self._loaded = _load(files)

    def current(self) -> LoadedCertificate:
        versions = self._file_versions()
        if versions != self._versions:
            self._versions = versions
            try:
                self._loaded = _load(self._files)
            except ValueError as error:
                self._warnings.warn(str(error))
            else:
                self._warnings.reset()
                _log.info("serving the new certificate in %s", self._files.chain)
        return self._loaded

    def server_context(self) -> ssl.SSLContext:
        """Return a context that gives each new connection the current certificate."""

        def use_current(connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
            connection.context = self.current().context

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.sni_callback = use_current
        return context

    def _file_versions(self) -> list[tuple[int, int, int]] | None:
        try:
            stats = [path.stat() for path in self._files if path is not None]
        except OSError:
            return None
        return [(stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in stats]


def _load(files: CertificateFiles) -> LoadedCertificate:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authorities = files.client_authorities
    try:
        loaded = LoadedCertificate(
            context,
            files.chain.read_bytes(),
            files.key.read_bytes(),
            None if authorities is None else authorities.read_bytes(),
        )
        # With a password, OpenSSL does not ask the terminal for one.
        context.load_cert_chain(files.chain, files.key, password="")
        if authorities is not None:
            context.load_verify_locations(authorities)
    except ssl.SSLError as error:
        names = " and ".join(str(path) for path in files if path is not None)
        message = f"{names} are not certificates in PEM with the matching, unencrypted key"
        raise ValueError(f"{message} ({error.reason or error.strerror})") from None
    except OSError as error:
        raise ValueError(f"{error.filename}: {error.strerror}") from None
    return loaded
