from kvatlas.web.tls import CertificateFiles


def write_certificate(authority, folder):
    """Write a certificate for loopback that a `trustme.CA` has signed, and return its files."""
    issued = authority.issue_cert("127.0.0.1", "localhost")
    files = CertificateFiles(folder / "tls.crt", folder / "tls.key")
    issued.cert_chain_pems[0].write_to_path(files.chain)
    issued.private_key_pem.write_to_path(files.key)
    return files
