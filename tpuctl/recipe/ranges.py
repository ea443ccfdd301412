"""The addresses that may reach an exposed endpoint."""

import ipaddress
from collections.abc import Sequence

from tpuctl.errors import UsageError

_MOST_ADDRESSES = 1 << 24  # more public addresses than this are nobody's own


def read_ranges(
    typed: Sequence[str], world: bool, option: str = "--allow", world_option: str = "--allow-world"
) -> list[str]:
    """Return the ranges in their shortest form. The options are named in errors."""
    ranges = []
    for text in (part.strip() for listed in typed for part in listed.split(",")):
        try:
            ranges.append(ipaddress.IPv4Network(text))
        except ValueError as error:
            hint = "Give an IPv4 address or range, such as 203.0.113.7 or 203.0.113.0/24."
            raise UsageError(f"{option} {text}: {error}.", hint) from None
    joined = list(ipaddress.collapse_addresses(ranges))
    public = [one for one in joined if not (one.is_private and one.prefixlen >= 8)]
    if sum(one.num_addresses for one in public) > _MOST_ADDRESSES and not world:
        raise UsageError(
            f"{option} {', '.join(map(str, public))} opens the port to the world.",
            f"Name your own addresses, or add {world_option} if you mean it.",
        )
    return [str(one) for one in joined]
