"""Looking after a deployment's server while a batch uses it."""

import contextlib
from collections.abc import Callable

from tpuctl.agent.protocol import fingerprint
from tpuctl.app import up
from tpuctl.app.app import App
from tpuctl.app.batch_source import where_it_runs
from tpuctl.batching.server import Server
from tpuctl.batching.state import Identity
from tpuctl.client.endpoint import Http
from tpuctl.clock import span
from tpuctl.deployment import failure
from tpuctl.deployment.core.deployment import Deployment
from tpuctl.deployment.core.helpers import is_attended
from tpuctl.deployment.hosts import tunnel
from tpuctl.deployment.observe import Observation, observe
from tpuctl.deployment.serving import clients
from tpuctl.errors import PreemptedError, ServerError, SshError, TpuctlError
from tpuctl.plan import own_folders
from tpuctl.plan.resolved import Resolved
from tpuctl.recipe.serve import Server as Entry
from tpuctl.state.record import Record

LOOK_SECONDS = 2
_GLANCE_SECONDS = 0.2  # at the batch's own view of the server, which costs nothing
_FAILED_LOOKS = 3  # the VM restarts a crashed server itself, and takes a moment to say so
_PAUSE_AFTER_AN_ERROR = 10


class Keeper:
    """Keeps a server's address right, and restarts the server when rows have killed it for good.

    `when_lost` is called while there is no TPU. It gets a new one, or waits a while for it, or raises.
    """

    def __init__(
        self,
        app: App,
        deployment: Deployment,
        server: Server,
        when_lost: Callable[[], None],
        models: dict[str, Identity] | None = None,
    ) -> None:
        self._app = app
        self._deployment = deployment
        self._server = server
        self._when_lost = when_lost
        self.ends_when_ready = False
        self._failed_looks = 0
        self._has_served = False
        self._models = models or served_by(deployment.record)  # which it must go on serving
        self._fine_at = deployment.clock.monotonic()

    def run(self) -> None:
        """Return when the server is released. Raise if it will not come back."""
        deployment = self._deployment
        while not self._server.released.is_set():
            try:
                pause = self.look()
            except TpuctlError as error:
                if not (failure.may_pass(error) or type(error) is SshError):
                    raise
                deployment.context.warn(f"{error.message} Trying again.")
                deployment.context.forget_logins()
                pause = _PAUSE_AFTER_AN_ERROR
            longest = deployment.record.effective.limits.ready
            if deployment.clock.monotonic() - self._fine_at > longest:
                raise ServerError(
                    f"{deployment.record.name} has not served for {span(longest)} (limits.ready).",
                    "Look with: tpuctl status <id>",
                )
            self._server.released.wait(pause)

    def look(self) -> float:
        """Do what the server needs now, and return the seconds until the next look."""
        server = self._server
        deployment = self._deployment
        if server.is_fine and not self.ends_when_ready:
            self._failed_looks = 0
            self._fine_at = deployment.clock.monotonic()
            return _GLANCE_SECONDS
        deployment.require_wanted()
        self._require_the_same_models()
        seen = observe(deployment)
        self._failed_looks = self._failed_looks + 1 if seen.state == "failed" and seen.node else 0
        if self.ends_when_ready and not seen.node:
            server.released.set()
        elif not seen.node:
            server.http = None
            self._when_lost()
        elif (
            deployment.record.service
        ):  # its controller replaces what fails, and goes on serving through changes
            self._join_if_ready(seen)
            server.is_hung = False
            return LOOK_SECONDS
        elif seen.is_locked:
            deployment.clock.sleep(LOOK_SECONDS)
        elif server.is_hung or (self._has_served and self._failed_looks >= _FAILED_LOOKS):
            server.http = None
            deployment.context.say(f"Restarting the server of {deployment.record.name}.")
            with contextlib.suppress(PreemptedError):  # the next look sees to that
                up.restart(self._app, deployment, [], skip_checks=True)
        else:
            with contextlib.suppress(PreemptedError):
                self._join_if_ready(seen)
            return LOOK_SECONDS
        server.is_hung = False
        self._fine_at = deployment.clock.monotonic()
        return 0

    def _require_the_same_models(self) -> None:
        record = self._deployment.record
        for name, now in served_by(record).items():
            before = self._models.get(name, now)
            if any(before[key] != now[key] for key in before.keys() & now.keys()):
                raise ServerError(
                    f"{record.name} has been given another model as {name} while the batch ran.",
                    "Serve the first again, or choose another --output.",
                )

    def _join_if_ready(self, seen: Observation) -> None:
        deployment = self._deployment
        is_left_unfinished = not (
            deployment.record.tpu_was_ready or deployment.record.service or is_attended(deployment)
        )
        if seen.state == "ready":
            http = Http(tunnel.ensure(deployment).url, clients.api_key(deployment))
            if http != self._server.http:
                self._server.http = http
            self._has_served = True
            if self.ends_when_ready:
                self._server.released.set()
        elif seen.state == "stopped" or self._failed_looks >= _FAILED_LOOKS or is_left_unfinished:
            why = f"The server of {deployment.record.name} is {seen.state}. {seen.detail or ''}"
            raise ServerError(why.strip(), "`tpuctl up <id>` starts it.")


def served_by(record: Record) -> dict[str, Identity]:
    return identities(Resolved.of_record(record, record.requested), record.sandbox)


def identities(resolved: Resolved, sandbox: bool) -> dict[str, Identity]:
    """Return what a recipe serves, by the names that a request may give."""
    served = {}
    for server in resolved.recipe.serve:
        version = _version_of(resolved, server)
        weights = {"weights": version} if version else {}
        for name in (server.served_name, *server.adapter_names):
            served[name] = {**where_it_runs(sandbox), "model": server.model, **weights}
        for adapter in server.adapter_entries:
            served[adapter.served_name]["adapter"] = _version_of(resolved, adapter) or adapter.model
    return served


def _version_of(resolved: Resolved, entry: Entry) -> str | None:
    snapshot = own_folders.snapshot_of(resolved, entry)
    version = fingerprint(snapshot["files"]) if snapshot else resolved.commit_of(entry)
    return version and f"{entry.model}@{version}"
