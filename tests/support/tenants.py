from typer.testing import CliRunner

from kvatlas.cli import app
from kvatlas.tenants.file import TenantFile


def tenant_file(folder, *names):
    """The file, and each tenant's headers."""
    path, headers = folder / "tenants", {}
    for name in names:
        key = CliRunner().invoke(app, ["tenants", "add", name, "--file", str(path)]).stdout.strip()
        headers[name] = {"authorization": f"Bearer {key}"}
    return TenantFile(path), headers
