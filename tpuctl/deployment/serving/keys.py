"""The named API keys of a service or an exposed deployment."""

import contextlib
import re
from collections.abc import Iterator

from tpuctl.deployment.core.deployment import Deployment
from tpuctl.deployment.hosts.vm import Hosts
from tpuctl.deployment.serving import expose
from tpuctl.deployment.serving.doors import GatewayDoor, door_of
from tpuctl.errors import UsageError
from tpuctl.state.record import DEFAULT_KEY, Exposure, NamedKey

MOST_KEYS = 1000
_NAME = re.compile(r"[A-Za-z0-9][-\w.@]{0,62}", re.ASCII)


def add(deployment: Deployment, name: str, rate: int | None) -> str:
    """Put a new key in force, and return it. Only its hash is kept."""
    if not _NAME.fullmatch(name):
        raise UsageError(
            f"{name[:80]!r} is not a name for a key.",
            "Use at most 63 letters, digits and - _ . @, and start with a letter or a digit.",
        )
    if name == DEFAULT_KEY:
        raise UsageError(f"`{DEFAULT_KEY}` is the key of `expose`.", "Choose another name.")
    with deployment.exclusive(), _opened(deployment) as (door, exposure):
        if any(key.name == name for key in exposure.keys):
            raise UsageError(
                f"{deployment.record.name} has a key called {name}.",
                f"To replace it, first run: tpuctl keys revoke <id> {name}",
            )
        if len(exposure.keys) >= MOST_KEYS:
            raise UsageError(f"There are {MOST_KEYS:,} keys, which is the limit.", "Revoke one first.")
        if rate and door.requests() is None:
            raise UsageError(
                "This gateway was started by an earlier tpuctl, and cannot limit a key's rate.",
                "Leave out --rate. The deployment's next TPU can.",
            )
        key = expose.new_key()
        named = NamedKey(name=name, hash=expose.hashed(key), rate=rate, created_at=deployment.clock.now())
        wanted = exposure.with_keys([*exposure.all_keys, named])
        _mark_the_rule(deployment, exposure, wanted)
        door.apply(wanted)  # last, so that no key is in force that was never shown
        return key


def revoke(deployment: Deployment, name: str) -> None:
    """End a key at once. Answers under way go on."""
    with deployment.exclusive(), _opened(deployment) as (door, exposure):
        names = [key.name for key in exposure.all_keys]
        if name not in names:
            raise UsageError(
                f"{deployment.record.name} has no key called {name[:80]}.",
                f"It has: {', '.join(names)}." if names else None,
            )
        wanted = exposure.with_keys([key for key in exposure.all_keys if key.name != name])
        door.apply(wanted)
        _mark_the_rule(deployment, exposure, wanted)


def with_requests(deployment: Deployment) -> list[tuple[NamedKey, int | None]]:
    """Return each key with its count of requests."""
    with _opened(deployment) as (door, exposure):
        counts = door.requests()
        return [(key, None if counts is None else counts.get(key.name, 0)) for key in exposure.all_keys]


@contextlib.contextmanager
def _opened(deployment: Deployment) -> Iterator[tuple[GatewayDoor, Exposure]]:
    with Hosts(deployment) as hosts:
        door = door_of(deployment, hosts.head)
        exposure = door.read()
        if not (exposure or door.keeps_keys_when_closed):
            raise UsageError(
                f"{deployment.record.name} is not exposed, so it has no keys.",
                "First run: tpuctl expose <id> --allow 203.0.113.0/24",
            )
        yield door, exposure or expose.closed(deployment, [])


def _mark_the_rule(deployment: Deployment, before: Exposure, wanted: Exposure) -> None:
    """The rule names the keys, so that a machine which missed this change brings no old key back."""
    if wanted.allow:
        expose.open_the_firewall(deployment, before, wanted)
