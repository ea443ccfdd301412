"""Telling a file that holds a key or a token, by its name or by its content."""

import re
from pathlib import Path

from pathspec import GitIgnoreSpec

_NAMES = GitIgnoreSpec.from_lines(
    [
        ".env", ".env.*", "*.env", ".envrc", ".netrc", "_netrc", ".pypirc", ".npmrc", ".git-credentials",
        "*.pem", "*.key", "*.p12", "*.pfx", "*.ppk", "*.jks", "id_rsa*", "id_dsa*", "id_ecdsa*",
        "id_ed25519*", ".ssh/", ".aws/", ".azure/", ".config/", ".cache/", ".docker/", ".kube/", ".gnupg/",
        ".huggingface/", ".kaggle/", "kaggle.json", ".boto", ".s3cfg", ".pgpass", ".vault-token",
        "*credentials*.json", "*service?account*.json", "gha-creds-*.json", "client_secret*.json",
        "secrets.json", "secrets.yaml", "secrets.yml", "secrets.toml", ".secrets", "*.tfstate",
    ]
)  # fmt: skip
_BYTES_READ = 256 << 10
# Each needs the secret itself, so that code and documents that only speak of one are shipped.
_CONTENT = re.compile(
    rb"""
    -----BEGIN[ A-Z]*PRIVATE[ ]KEY(?:[ ]BLOCK)?-----(?:\s|\\[rn])+(?:[\w+/]{40}|Proc-Type:|Version:|Comment:)
    | PuTTY-User-Key-File-\d:
    | "(?:refresh_token|client_secret)"\s*:\s*"[\w/.~+-]{20}
    | (?:aws_secret_access_key|AWS_SECRET_ACCESS_KEY|client-key-data)\s*[=:]\s*["']?[\w+/]{40}
    | hf_(?<!\whf_)[A-Za-z0-9]{34}\b
    | gh[pousr]_(?<!\wgh._)[A-Za-z0-9]{36}\b
    | github_pat_\w{60}
    | ya29\.[\w.-]{60}
    | sk-(?:proj|ant)-[\w-]{40}
    """,
    re.VERBOSE,
)


def has_such_a_name(path: str) -> bool:
    """Whether a relative path, with a slash at the end for a folder, is one that keys are kept under."""
    return _NAMES.match_file(path.lower())


def holds_one(path: Path) -> bool:
    """Whether a small file has a key in it. A large one is data, in which anything may be quoted."""
    if path.stat().st_size > _BYTES_READ:
        return False
    return bool(_CONTENT.search(path.read_bytes().replace(b"\0", b"")))  # PowerShell writes UTF-16
