"""The logs of a service's replicas, read on its controller."""

import contextlib
from collections import deque
from collections.abc import Iterator

from tpuctl.deployment.core.context import Context
from tpuctl.deployment.core.deployment import Deployment
from tpuctl.deployment.hosts import logs
from tpuctl.deployment.hosts.vm import Hosts
from tpuctl.deployment.serving import clients
from tpuctl.errors import TpuctlError, UsageError
from tpuctl.service.home import Home
from tpuctl.state.record import Record


def read(
    context: Context,
    home: Home,
    *,
    replica: str | None,
    step: str | None,
    model: str | None,
    worker: str,
    tail: int | None,
    follow: bool,
) -> Iterator[str]:
    """Return the lines of one replica or of all. With none that runs, those of the one that failed last."""
    running = [record for record in context.store.live() if record.hosts and record.intent == "up"]
    if replica == "failed" or (not running and not replica and home.failed_logs.exists()):
        return _of_the_failed(home, step, tail)
    chosen = [record for record in running if replica in (None, record.name, record.id)]
    if not chosen:
        names = ", ".join(record.name for record in running)
        raise UsageError(
            f"No replica{f' called {replica}' if replica else ''} has a VM.",
            f"There are: {names}." if names else "The loop's own log: tpuctl logs <id> --step controller",
        )

    def lines_of(record: Record) -> Iterator[str]:
        deployment = Deployment(context, record)
        try:
            with Hosts(deployment) as hosts:
                vm = hosts.chosen(worker)[0]
                task = clients.served(deployment, model).task if model else None
                yield from logs.read(vm, logs.choose(vm, step, task), tail, follow)
        except TpuctlError as error:
            yield f"Error: {error.message} {error.hint or ''}".strip()

    return (
        lines_of(chosen[0])
        if replica
        else logs.of_all_hosts({one.name: lines_of(one) for one in chosen}, follow)
    )


def saved(home: Home) -> dict[str, str]:
    """Return the logs of the replica that failed last, by the names of their files."""
    with contextlib.suppress(OSError):
        return {
            path.name: path.read_text(errors="replace") for path in sorted(home.failed_logs.glob("*.log"))
        }
    return {}


def _of_the_failed(home: Home, step: str | None, tail: int | None) -> Iterator[str]:
    found = {name.removesuffix(".log"): text.splitlines() for name, text in saved(home).items()}
    if not found:
        raise UsageError("No replica has failed and left a log.")
    streams = {
        f"failed {name}": iter(deque(lines, tail)) for name, lines in found.items() if step in (None, name)
    }
    return logs.of_all_hosts(streams, follow=False)
