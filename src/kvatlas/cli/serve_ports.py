"""The options of `kvatlas serve` for TLS and for the picker's port."""

from pathlib import Path
from typing import Annotated, Any

import typer

from kvatlas.gateway.settings import PickerSettings
from kvatlas.web.extras import missing_extra
from kvatlas.web.tls import CertificateFiles, ReloadingCertificate


def _pem_file(meaning: str) -> Any:
    return typer.Option(metavar="FILE", help=meaning)


TlsCert = Annotated[
    Path | None, _pem_file("The public port's certificate chain. It is read again when it changes.")
]
TlsKey = Annotated[Path | None, _pem_file("Its key.  [default: in the certificate's file]")]
PickerPort = Annotated[
    int | None,
    typer.Option(min=0, max=65535, help="Also be an endpoint picker for Envoy, on this port."),
]
PickerHost = Annotated[
    str | None, typer.Option(help="The picker's address.  [default: that of --host]")
]
PickerTlsCert = Annotated[Path | None, _pem_file("The picker's certificate chain.")]
PickerTlsKey = Annotated[Path | None, _pem_file("Its key.  [default: in the certificate's file]")]
PickerClientCa = Annotated[
    Path | None,
    _pem_file("Let only proxies with a certificate from this authority use the picker."),
]
PickerFallbacks = Annotated[
    int,
    typer.Option(
        min=0, max=8, help="Name so many further workers, for a proxy that can try them in turn."
    ),
]
InsecurePicker = Annotated[
    bool,
    typer.Option(
        "--insecure-picker", help="Let the picker ask for no token, even away from loopback."
    ),
]


def certificate_files(
    flag_prefix: str, chain: Path | None, key: Path | None, client_authorities: Path | None = None
) -> CertificateFiles | None:
    """Return the files that the flags with this prefix name, once they have proved usable."""
    flag = f"{flag_prefix}-cert"
    if chain is None:
        if key or client_authorities:
            raise typer.BadParameter("a key or an authority needs a certificate", param_hint=flag)
        return None
    files = CertificateFiles(
        chain.expanduser(),
        (key or chain).expanduser(),
        client_authorities and client_authorities.expanduser(),
    )
    try:
        ReloadingCertificate(files)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=flag) from None
    return files


def picker_settings(
    host: str,
    port: int | None,
    certificate: CertificateFiles | None,
    fallbacks: int,
    is_unprotected: bool,
) -> PickerSettings | None:
    if port is None:
        if certificate or fallbacks:
            raise typer.BadParameter("the picker's other flags need it", param_hint="--picker-port")
        return None
    if problem := missing_extra("picker", "the picker"):
        raise typer.BadParameter(problem, param_hint="--picker-port")
    return PickerSettings(host, port, certificate, fallbacks, is_unprotected)
