"""A batch on a deployment that is there."""

import contextlib
import threading
from collections.abc import Iterator, Sequence

from tpuctl import advice
from tpuctl.app.app import App
from tpuctl.app.batch_keeper import LOOK_SECONDS, Keeper, served_by
from tpuctl.app.batch_source import Taximeter, Where
from tpuctl.batching.server import Server
from tpuctl.batching.state import Identity
from tpuctl.deployment.core.deployment import Deployment
from tpuctl.deployment.core.helpers import is_attended
from tpuctl.deployment.hosts import tunnel
from tpuctl.deployment.summary import price_per_hour
from tpuctl.errors import UsageError, as_error


class ExistingDeployment:
    def __init__(self, app: App, where: Where) -> None:
        if not (where.on or app.context.store.live()):
            raise UsageError("Say where to run it.", "Give --on NAME, --url URL or --recipe RECIPE.")
        self.clock = app.context.clock
        self._app = app
        self._where = where
        self._deployment = app.deployment(where.on)
        self._meter = Taximeter(self.clock)
        if where.sandbox and not self._deployment.record.sandbox:
            raise UsageError(f"{self._deployment.record.name} is on Google Cloud.", "Leave out --sandbox.")

    def models(self, is_needed: bool) -> dict[str, Identity]:
        deployment = self._deployment
        if is_needed:
            deployment.require_wanted()
            if not deployment.record.model_names:
                tunnel.require_server(deployment)
        return served_by(deployment.record)

    def default_among(self, served: dict[str, Identity]) -> str:
        return next(iter(served))

    @contextlib.contextmanager
    def servers(self, rows: int) -> Iterator[Sequence[Server]]:
        server = Server(self._deployment.record.name)
        if not rows:
            yield [server]
            return
        price = self._where.price
        self._meter.start(price_per_hour(self._deployment) if price is None else price)
        # A deployment of its own, since its thread reloads the record.
        deployment = Deployment(self._app.context, self._deployment.record)
        keeper = Keeper(self._app, deployment, server, lambda: _await_replacement(deployment))
        thread = threading.Thread(target=_keep, args=(keeper, server), daemon=True)
        thread.start()
        try:
            yield [server]
            if not server.is_fine:  # the last row has killed it, and others may need it
                keeper.ends_when_ready = True
                thread.join()
            if server.failure:
                self._app.warn(server.failure.message)
        finally:
            server.released.set()

    def dollars(self) -> dict[str, float | None]:
        return self._meter.dollars()


def _keep(keeper: Keeper, server: Server) -> None:
    try:
        keeper.run()
    except BaseException as cause:
        server.failure = as_error(cause)


def _await_replacement(deployment: Deployment) -> None:
    """Wait a moment if the deployment's TPU is on its way, or is about to be requested. Else raise."""
    record = deployment.reload()
    if not (deployment.is_locked or (is_attended(deployment) and record.recreates_on_preemption)):
        deployment.require_tpu()
        if not is_attended(deployment):
            raise UsageError(f"{record.name} is not set up: it is {record.state}.", advice.SEE_PROGRESS)
    deployment.clock.sleep(LOOK_SECONDS)
