"""Sending the hosts the files of local folders that their steps wait for."""

import math
from collections.abc import Mapping, Sequence

from tpuctl.agent.protocol import Awaited, TaskState
from tpuctl.agent.units import in_units
from tpuctl.clock import span
from tpuctl.deployment.core.deployment import Deployment
from tpuctl.deployment.hosts.vm import Hosts, Vm
from tpuctl.errors import RecipeError, SshError
from tpuctl.events import Event
from tpuctl.plan import host_plan, own_folders
from tpuctl.plan.resolved import Resolved
from tpuctl.recipe.serve import Server
from tpuctl.ssh import transfer

_SPELL_SECONDS = 5  # between two looks at the other steps, one of which may have failed
_LOSSES = 5  # of the link, in a row


class Sender:
    def __init__(self, deployment: Deployment, resolved: Resolved, hosts: Hosts) -> None:
        self._deployment = deployment
        self._resolved = resolved
        self._hosts = hosts
        self._losses = 0
        self._first: dict[str, tuple[float, int]] = {}  # by step: when it began, and the bytes to go then
        self._turns = list(resolved.recipe.models_and_adapters)
        self.seconds = 0.0  # spent sending, which `limits.ready` does not count

    def send_some(self, states: Mapping[str, Sequence[TaskState]], titles: Mapping[str, str]) -> None:
        """Send for a few seconds, if any step waits for files. `states` has each step's, host by host."""
        clock = self._deployment.clock
        for entry in self._turns:
            name = host_plan.weights_step(entry)
            awaited = {
                worker: wanted
                for worker, state in enumerate(states.get(name, []))
                if (wanted := awaited_by(state))
            }
            if awaited:
                began = clock.monotonic()
                self._send_to_all(entry, awaited, titles[name], began + _SPELL_SECONDS)
                self.seconds += clock.monotonic() - began
                # They take turns, since a step that gets nothing for long gives up.
                self._turns.append(self._turns.pop(self._turns.index(entry)))
                return

    def _send_to_all(self, entry: Server, awaited: Mapping[int, Awaited], title: str, until: float) -> None:
        clock = self._deployment.clock
        try:
            sources = own_folders.sources_of(self._resolved, entry)
        except RecipeError as error:
            log = self._hosts.head.agent.log_tail("steps", host_plan.weights_step(entry), 5)
            error.log = log.splitlines()  # it says why the bucket's copy would not do
            raise
        shown_at = 0.0

        def send(vm: Vm) -> None:
            wanted = awaited[vm.worker]
            paths = {
                digest: f"{wanted['folder']}/{digest}" for digest in wanted["sizes"] if digest in sources
            }

            def go_on(left: int) -> bool:
                nonlocal shown_at
                if vm.worker == min(awaited) and clock.monotonic() - shown_at >= 0.5:
                    shown_at = clock.monotonic()
                    self._show(title, left)
                return clock.monotonic() < until

            files = {path: sources[digest] for digest, path in paths.items()}
            sizes = {path: wanted["sizes"][digest] for digest, path in paths.items()}
            transfer.resume(vm.connect(), files, sizes, go_on)

        try:
            self._hosts.each(send, [vm for vm in self._hosts.vms if vm.worker in awaited])
            self._losses = 0
        except SshError:
            self._losses += 1
            if self._losses >= _LOSSES:
                raise

    def _show(self, title: str, left: int) -> None:
        now = self._deployment.clock.monotonic()
        began, total = self._first.setdefault(title, (now, left))
        text = upload_progress(total - left, total, now - began)
        self._deployment.context.emit(Event("setup", text, title, "running", stage="weights"))


def awaited_by(state: TaskState) -> Awaited | None:
    return state.get("awaits") if state["status"] == "running" else None


def upload_progress(sent: int, total: int, seconds: float) -> str:
    """Word how far an upload is. `sent` is what has gone in those seconds."""
    text = f"upload {sent * 100 // max(total, 1)}% of {in_units(total)}"
    if not (sent > 0 and seconds >= 2):
        return text
    return f"{text}, {span(math.ceil((total - sent) * seconds / sent))} left"
