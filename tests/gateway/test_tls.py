import ssl

import aiohttp
import pytest
import trustme
from typer.testing import CliRunner

from kvatlas.cli import app
from tests.support.certificates import write_certificate


async def status(gateway, authority, **body):
    """Send a request on a new connection, and return None if the certificate is not trusted."""
    context = ssl.create_default_context()
    authority.configure_trust(context)
    options = {"json": {"prompt": "a", **body}, "headers": {"connection": "close"}, "ssl": context}
    try:
        async with gateway.post(**options) as response:
            await response.read()
            return response.status
    except aiohttp.ClientConnectorCertificateError:
        return None


@pytest.mark.parametrize("processes", [1, 2])
async def test_the_public_port_takes_up_a_new_certificate_but_not_a_broken_one(
    cluster, tmp_path, processes
):
    old, new = trustme.CA(), trustme.CA()
    files = write_certificate(old, tmp_path)
    gateway = await cluster.gateway(await cluster.engine(), certificate=files, processes=processes)
    assert [await status(gateway, one, stream=True) for one in (old, new)] == [200, None]
    files.key.write_text("half written")
    assert await status(gateway, old, model="unknown") == 404
    write_certificate(new, tmp_path)
    assert [await status(gateway, one) for one in (old, new)] == [None, 200]


def test_an_unusable_certificate_is_refused_at_the_start(tmp_path):
    files = write_certificate(trustme.CA(), tmp_path)
    trustme.CA().private_key_pem.write_to_path(files.key)
    for key, cause in (files.key, "matching"), (tmp_path / "missing", "No such file"):
        result = CliRunner().invoke(app, ["serve", f"--tls-cert={files.chain}", f"--tls-key={key}"])
        assert (result.exit_code, cause in " ".join(result.output.split())) == (2, True)
