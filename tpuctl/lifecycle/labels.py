"""How a deployment is recognised in the cloud."""

import hashlib

from tpuctl.state.record import Record

FORMAT, ID, NAME, OWNER = "tpuctl-format", "tpuctl-id", "tpuctl-name", "tpuctl-owner"
_FORMAT_VERSION = "1"


def owner_of(account: str) -> str:
    return hashlib.sha256(account.lower().encode()).hexdigest()[:16]


def labels_for(record: Record) -> dict[str, str]:
    return {FORMAT: _FORMAT_VERSION, ID: record.id, NAME: record.name, OWNER: record.owner}


def network_tag(record: Record) -> str:
    return f"tpuctl-{record.id}"


def next_resource_id(record: Record) -> str:
    """Never reused. It starts with a letter, and stays within a DNS label's 63 characters."""
    return f"tpuctl-{record.name}-{record.id}-{len(record.resources) + 1}"
