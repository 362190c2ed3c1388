"""The `delm certificates` command, which writes the TLS files that secure a Dask cluster."""

import datetime
import os
from pathlib import Path
from typing import TYPE_CHECKING

import click

from delm.cli import options

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
    from cryptography.x509 import Certificate


@click.command(epilog="Example: delm certificates ~/.delm-tls")
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option(
    "--days", type=click.IntRange(1, 36500), default=365, show_default=True, help="Days to expiry."
)
def certificates(folder: Path, days: int) -> None:
    """Create the TLS files that secure a Dask cluster.

    It writes ca.pem, cert.pem and key.pem to FOLDER, for the scheduler, the workers and the
    clients. Anyone who has key.pem can run code on the cluster. The certificate authority's own key
    is discarded, so it can sign nothing else.
    """
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    if folder.exists() and any(folder.iterdir()):
        raise FileExistsError(f"{folder} is not empty. Choose a new folder.")
    authority, cluster = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    pem = serialization.Encoding.PEM
    contents = {
        "ca.pem": _certificate(authority, authority, days).public_bytes(pem),
        "cert.pem": _certificate(cluster, authority, days).public_bytes(pem),
        "key.pem": cluster.private_bytes(
            pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        ),
    }
    folder.mkdir(0o700, parents=True, exist_ok=True)
    for name, content in contents.items():
        descriptor = os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        with open(descriptor, "wb") as file:
            file.write(content)
    options.note(f"Wrote {', '.join(contents)} to {folder}. Pass --tls {folder} to use them.")


def _certificate(
    key: "EllipticCurvePrivateKey", signer: "EllipticCurvePrivateKey", days: int
) -> "Certificate":
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes

    def name(owner: object) -> x509.Name:
        text = "delm authority" if owner is signer else "delm cluster"
        return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])

    now = datetime.datetime.now(datetime.UTC)
    is_authority = key is signer
    # In KeyUsage's order: the authority signs certificates and CRLs, and the cluster signs data.
    uses = [not is_authority, False, False, False, False, is_authority, is_authority, False, False]
    return (
        x509.CertificateBuilder(
            name(signer), name(key), key.public_key(), x509.random_serial_number()
        )
        .not_valid_before(now - datetime.timedelta(days=1))  # allow for clock skew
        .not_valid_after(now + datetime.timedelta(days=days))
        .add_extension(x509.BasicConstraints(ca=is_authority, path_length=None), critical=True)
        .add_extension(x509.KeyUsage(*uses), critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False
        )
        .sign(signer, hashes.SHA256())
    )
