"""A deployment's own SSH key."""

from pathlib import Path

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from tpuctl.state.files import write_atomically


def ensure_key(path: Path) -> str:
    """Make the private key if it is missing, and return its public half as `ssh-ed25519 AAAA...`."""
    if not path.exists():
        pem = Ed25519PrivateKey.generate().private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH, serialization.NoEncryption()
        )
        write_atomically(path, pem)
    public = serialization.load_ssh_private_key(path.read_bytes(), password=None).public_key()
    return public.public_bytes(serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH).decode()
