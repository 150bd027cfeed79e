"""The generated credentials of the local services, in files that only their owner can read."""

import secrets
import shlex
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path

from bidwright.storage.errors import UnavailableError

PASSWORD_FILE_NAME = "password"
CERTIFICATE_FILE_NAME = "dask.pem"
CLIENT_ENVIRONMENT_FILE_NAME = "client.env"

# Dask's own temporary certificate expires after a year, which `serve` can outlive.
CERTIFICATE_LIFETIME = timedelta(days=36500)


def read_or_create_password(path: Path) -> str:
    """Return the Prefect auth string, `user:password`, in `path`. A missing or empty file gets a random one."""
    try:
        password = path.read_text(encoding="ascii").strip() if path.exists() else ""
        password = password or f"bidwright:{secrets.token_hex(16)}"
        _write_private_file(path, f"{password}\n")  # also restores the mode of a copied file
    except (OSError, UnicodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not ASCII text"
        raise UnavailableError(f"Cannot use the password file {path}: {reason}. Delete it to get a new one.") from None
    return password


def create_certificate(path: Path) -> None:
    """Write a new private key and its self-signed certificate to `path`, as PEM."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=bidwright")
    now = datetime.now(UTC)
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - timedelta(days=1),  # the clock may be set back
        not_valid_after=now + CERTIFICATE_LIFETIME,
    ).sign(key, hashes.SHA256())
    key_bytes = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    _write_private_file(path, (key_bytes + certificate.public_bytes(Encoding.PEM)).decode())


@contextmanager
def create_client_environment_file(directory: Path, environment: Mapping[str, str]) -> Iterator[None]:
    """Provide a script in `directory` that exports `environment` in another shell, until the block ends."""
    path = directory / CLIENT_ENVIRONMENT_FILE_NAME
    _write_private_file(path, "".join(f"export {name}={shlex.quote(value)}\n" for name, value in environment.items()))
    try:
        yield
    finally:
        path.unlink(missing_ok=True)


def exclude_credentials_from_git(directory: Path) -> None:
    """List the credential files in a new `.gitignore` in `directory`, which is often inside a repository."""
    if not (path := directory / ".gitignore").exists():
        path.write_text(f"/{PASSWORD_FILE_NAME}\n/{CERTIFICATE_FILE_NAME}\n/{CLIENT_ENVIRONMENT_FILE_NAME}\n")


def _write_private_file(path: Path, text: str) -> None:
    # A temporary file has mode 0600 from its creation, whatever the umask or the mode of the file it replaces.
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=path.parent, delete=False) as file:
        file.write(text)
    Path(file.name).replace(path)
