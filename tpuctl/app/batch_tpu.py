"""One TPU that a batch makes for itself: getting it, replacing it, and deleting it when it is released."""

import contextlib
import re
import threading

from tpuctl.app import planner, teardown, up
from tpuctl.app.app import App
from tpuctl.app.batch_keeper import LOOK_SECONDS, Keeper
from tpuctl.batching.heart import Heart
from tpuctl.batching.server import Server
from tpuctl.batching.state import Identity
from tpuctl.deployment import failure
from tpuctl.deployment.core.deployment import Deployment
from tpuctl.deployment.core.recovery import MAX_UNREADY_REPLACEMENTS
from tpuctl.deployment.hosts import tunnel
from tpuctl.errors import CapacityError, CloudError, PreemptedError, SshError, TpuctlError, as_error
from tpuctl.recipe.models import Recipe
from tpuctl.state import transitions
from tpuctl.state.record import Record

_LONGEST_PAUSE = 120
_NEEDS_THE_TPU = re.compile(r"tpuctl (up|restart|status|ssh|tunnel)\b")
# No guardian, since that would go on replacing TPUs after the batch was killed.
_OPTIONS = up.Options(with_tunnel=False, with_guardian=False, resumes=True)


class OwnTpu:
    """It works in threads, with an `App` of its own. With no recipe it only deletes what has its name."""

    def __init__(
        self,
        app: App,
        server: Server,
        recipe: Recipe | None,
        run_setup: bool = False,
        models: dict[str, Identity] | None = None,
    ) -> None:
        self.server = server
        self._ids: set[str] = set()  # of the deployments that it has had
        self.cause: TpuctlError | None = None  # of the batch's end, if that is a failure
        self.undeleted: TpuctlError | None = None
        self.has_ended = threading.Event()
        self._app = app
        self._recipe = recipe
        self._run_setup = run_setup
        self._models = models
        self._context = app.context
        self._heart = Heart(app.context.clock)
        self._serving = threading.Thread(target=self._serve, daemon=True)

    def start(self) -> None:
        self._serving.start()
        threading.Thread(target=self._beat, daemon=True).start()
        threading.Thread(target=self._delete_when_released, daemon=True).start()

    def records(self) -> list[Record]:
        """Return the readable records of its deployments, with any changes that the disk has refused."""
        found = []
        for deployment_id in sorted(self._ids):
            with contextlib.suppress(TpuctlError):
                found.append(self._context.store.load(deployment_id))
        return found

    def close(self) -> None:
        self._app.close()

    def _live_record(self) -> Record | None:
        record = self._context.store.named(self.server.name)
        if not record or record.state == "deleted":
            return None
        self._ids.add(record.id)
        return record

    def _serve(self) -> None:
        try:
            if self._recipe and (deployment := self._get_ready(None)):
                _keep_off_the_usual_port(deployment)
                Keeper(
                    self._app, deployment, self.server, lambda: self._replace(deployment), self._models
                ).run()
        except BaseException as cause:
            if not self.server.released.is_set():
                error = as_error(cause)
                error.message = self._app.addressed(error.message)
                if _NEEDS_THE_TPU.search(error.hint or ""):  # which is about to be deleted
                    error.hint = None
                self.server.failure = error

    def _replace(self, deployment: Deployment) -> None:
        resource = deployment.refresh_until_settled()
        record = deployment.reload()
        if record.deadline_has_passed(deployment.clock.now()):
            raise CloudError(
                f"The lifetime of {record.name} has ended (limits.lifetime).",
                "For a longer one: --set limits.lifetime=3d",
            )
        if resource and resource.is_alive:
            self.server.released.wait(LOOK_SECONDS)
        elif self._may_be_replaced(record):
            self._get_ready(deployment)
        else:
            raise CloudError(
                f"{record.name} is not replaced. {record.loss.reason if record.loss else ''}".strip()
            )

    def _may_be_replaced(self, record: Record) -> bool:
        """Whether the TPU was preempted, or has ended itself for want of the batch, and not by a person."""
        loss = record.loss
        if not loss or (loss.by and not loss.by.endswith(".gserviceaccount.com")):
            return False
        lost = next(attempt for attempt in record.resources if attempt.end is loss)
        was_abandoned = loss.kind in ("idle", "removed") and self._heart.has_missed(lost.resource_id, record)
        return loss.kind in ("preempted", "claim") or was_abandoned

    def _get_ready(self, deployment: Deployment | None) -> Deployment | None:
        """Run `up` until it works, for as long as its failures are of a kind that may pass."""
        unready = 0
        pause = 1
        while not self.server.released.is_set():
            if deployment:
                deployment.require_wanted()
            try:
                return self._up(deployment)
            except TpuctlError as error:
                deployment = deployment or self._app.current
                if not deployment:
                    raise
                record = deployment.reload()
                self._ids.add(record.id)
                is_lost = isinstance(error, PreemptedError) or (
                    type(error) is CloudError and self._may_be_replaced(record)
                )
                is_unready = is_lost or bool(record.ready_at and type(error) is SshError)
                unready += is_unready
                is_scarce = bool(record.ready_at and isinstance(error, CapacityError))
                is_over = unready >= MAX_UNREADY_REPLACEMENTS or record.deadline_has_passed(
                    deployment.clock.now()
                )
                if is_over or not (is_unready or is_scarce or failure.may_pass(error)):
                    raise
                if is_lost and not record.ready_at:  # `up` has deleted the deployment with its TPU
                    deployment = None
                self._app.warn(f"{error.message} Trying again in {pause} s.")
                self._context.forget_logins()
            self.server.released.wait(pause)
            pause = min(pause * 2, _LONGEST_PAUSE)
        return None

    def _up(self, deployment: Deployment | None) -> Deployment:
        if deployment:
            with deployment.exclusive():
                up.start(deployment, planner.plan_from_record(deployment), _OPTIONS)
            return deployment
        assert self._recipe  # which the batch has checked
        leftover = self._live_record()
        if leftover and leftover.requested_json.get("tpu") != self._recipe.to_json()["tpu"]:
            teardown.end_lease(Deployment(self._context, leftover), None)  # `up` cannot change that part
        return up.up(self._app, self._recipe, _OPTIONS, skip_checks=True, run_setup=self._run_setup)[0]

    def _beat(self) -> None:
        while not self.server.released.wait(1):
            with contextlib.suppress(TpuctlError, OSError):
                if current := self._app.current:
                    self._ids.add(current.record.id)
                    self._heart.beat(Deployment(self._context, self._context.store.load(current.record.id)))

    def _delete_when_released(self) -> None:
        """Delete until `up` has ended too, since that may register a deployment at the last moment."""
        self.server.released.wait()
        try:
            while True:
                is_last = not self._serving.is_alive()
                if record := self._live_record():
                    deployment = Deployment(self._context, record)
                    teardown.end_lease(deployment, self.cause)
                if is_last:
                    break
                self._serving.join(0.2)
        except BaseException as cause:
            self.undeleted = as_error(cause)
            self._app.warn(self.undeleted.message)
        finally:
            self.has_ended.set()


def _keep_off_the_usual_port(deployment: Deployment) -> None:
    """Give the tunnel any free port, since the user's own deployments want 8000."""
    if not deployment.record.local_port:
        with tunnel.listen_on(0) as probe:
            deployment.apply(transitions.set_local_port, probe.getsockname()[1])
