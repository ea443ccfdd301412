"""A deployment's own SSH key."""

from pathlib import Path

import paramiko
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from tpuctl.errors import UsageError
from tpuctl.state.files import write_atomically


def ensure_key(path: Path) -> str:
    """Make the private key if it is missing, and return its public half as `ssh-ed25519 AAAA...`."""
    if not path.exists():
        pem = Ed25519PrivateKey.generate().private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH, serialization.NoEncryption()
        )
        write_atomically(path, pem)
    return public_half(path)


def public_half(path: Path) -> str:
    try:
        key = paramiko.PKey.from_path(path)
    except (OSError, ValueError, TypeError, paramiko.SSHException, paramiko.pkey.UnknownKeyType) as error:
        raise UsageError(
            f"Cannot use {path} as an SSH key: "
            f"{getattr(error, 'strerror', None) or 'it is no private key, or has a passphrase'}.",
            "Mend ssh.key_file, or leave it out and tpuctl makes a key.",
        ) from None
    return f"{key.get_name()} {key.get_base64()}"
