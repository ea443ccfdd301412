"""The gateway's TLS certificate: one made for the VM, or the user's own."""

import ipaddress
import ssl
from collections.abc import Sequence
from datetime import datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from tpuctl.errors import UsageError

_VALID = timedelta(days=397)


def generate(
    name: str, addresses: Sequence[str], now: datetime, valid: timedelta = _VALID
) -> tuple[str, str]:
    """Return a certificate and its key. It is no authority, so trusting it vouches for this VM alone."""
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
    ips = [x509.IPAddress(ipaddress.ip_address(one)) for one in dict.fromkeys(addresses)]
    names = [x509.DNSName(name), *ips]
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(hours=1))
        .not_valid_after(now + valid)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return certificate.public_bytes(pem).decode(), private.decode()


def read_own(certificate: str, key: str) -> str:
    """Return the user's certificate and key as one text, once OpenSSL has taken them as a pair."""
    try:
        text = "\n".join(Path(path).read_text("ascii", errors="ignore") for path in (certificate, key))
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except ssl.SSLError as error:
        raise UsageError(
            f"{certificate} and {key} are not a certificate and its key: {error.reason or 'not PEM'}.",
            "Both must be PEM files, and the key must have no passphrase.",
        ) from None
    except OSError as error:
        raise UsageError(
            f"Cannot read {error.filename}: {error.strerror}.", "Check --cert and --key."
        ) from None
    return text
