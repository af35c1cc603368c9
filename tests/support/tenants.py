from typer.testing import CliRunner

from kvatlas.cli import app
from kvatlas.tenants.file import TenantFile


def add_tenant(path, name, *flags):
    """Add a tenant to a file, and return the headers with its key."""
    result = CliRunner().invoke(app, ["tenants", "add", name, "--file", str(path), *flags])
    assert result.exit_code == 0, result.output
    return {"authorization": f"Bearer {result.stdout.strip()}"}


def tenant_file(folder, *names):
    """Return a new tenant file, and each tenant's headers."""
    headers = {name: add_tenant(folder / "tenants", name) for name in names}
    return TenantFile(folder / "tenants"), headers
