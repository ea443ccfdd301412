"""What every use case is given: the wiring, and what the present command has done so far."""

import functools
import traceback
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tpuctl import advice, masking
from tpuctl.errors import InterruptError, TpuctlError, UsageError
from tpuctl.events import Emit, Event

if TYPE_CHECKING:
    from tpuctl.app.wiring import Wiring
    from tpuctl.cloud.provider import Buckets
    from tpuctl.deployment.core.context import Context
    from tpuctl.deployment.core.deployment import Deployment
    from tpuctl.plan.platform import Platform
    from tpuctl.state.record import Record


class App:
    """One command, call of the Python API or background process. It imports the rest when that is used."""

    def __init__(self, on_event: Emit) -> None:
        masking.add_from_this_machine()
        self._on_event = on_event
        self._latest: dict[tuple[str | None, str], Event] = {}  # of each step
        self.sandbox = False
        self.current: Deployment | None = None  # the one that a failure is about
        self.nothing_bills_yet = False  # so far, and so a failure leaves nothing billing
        self.findings: dict[str, Any] = {}  # keys that a failure's JSON has beside `error`
        self.new_api_key: str | None = None  # of `service.expose`, for the front end to show once
        self.keeps_errors = True  # for `report`

    def emit(self, event: Event) -> None:
        if not event.deployment:
            current = self.current.record.id if self.current else None
            event = replace(event, text=self.addressed(event.text), deployment=current, sandbox=self.sandbox)
        if event.status:
            # A loop that polls reports the same state many times.
            if self._latest.get((event.deployment, event.title)) == event:
                return
            self._latest[event.deployment, event.title] = event
        self._on_event(event)

    def addressed(self, text: str) -> str:
        """Return a message with the commands that it advises made to fit the present deployment."""
        if not self.current:
            return text
        record = self.current.record
        return advice.addressed(text, record.id, has_vm=record.intent == "up" and bool(record.hosts))

    def say(self, text: str) -> None:
        self.emit(Event("notice", text))

    def warn(self, text: str) -> None:
        self.emit(Event("warning", text))

    @functools.cached_property
    def wiring(self) -> "Wiring":
        from tpuctl.app.wiring import Wiring

        return Wiring(self.emit, self.keeps_errors)

    @property
    def context(self) -> "Context":
        return self.wiring.context

    @property
    def platform(self) -> "Platform":
        return self.context.platform(self.sandbox)

    def buckets(self) -> "Buckets":
        """Return Cloud Storage, for a command that has no deployment. A bucket is named without a project."""
        target = self.wiring.target(None, False) or self.wiring.new_target("none", False)
        return self.context.cloud(target).buckets()

    def deployment(self, name: str | None) -> "Deployment":
        """Work on the deployment with this name or id or, with none, on the only one."""
        deployment = self.work_on(self.context.store.choose(name))
        self.resume_recovery(deployment)
        return deployment

    def resume_recovery(self, deployment: "Deployment") -> None:
        """Turn the replacement of preempted TPUs on again if it has ended, or say that it is off."""
        if deployment.record.recreates_on_preemption:
            from tpuctl.deployment import guarding

            guarding.resume(deployment)

    def work_on(self, record: "Record") -> "Deployment":
        from tpuctl.deployment.core.deployment import Deployment

        masking.add_variables(record.secret_sources)
        masking.keep_visible(record.id, record.name, record.project, *(one.zone for one in record.resources))
        self.current = Deployment(self.context, record)
        self.sandbox = record.sandbox
        return self.current

    def close(self) -> None:
        if "wiring" in vars(self):
            self.wiring.close()

    def note_failure(self, error: TpuctlError) -> None:
        """Complete the error with whether a TPU is billing, and write it down for `report`."""
        if self.current and not error.aftermath:
            from tpuctl.deployment.tpu.ownership import ownership_of

            ownership_of(self.current).conclude(error)
        elif self.nothing_bills_yet and error.billing is None and not error.aftermath:
            error.billing = False
        error.message = self.addressed(error.message)
        error.hint = error.hint and self.addressed(error.hint)
        is_mistyped = isinstance(error, UsageError | InterruptError) and not self.current
        if self.keeps_errors and not is_mistyped:
            self._write_down(error)

    def _write_down(self, error: TpuctlError) -> None:
        from tpuctl import paths
        from tpuctl.state.journal import Journal

        entry = {
            "source": "command",
            "deployment": self.current.record.id if self.current else None,
            "sandbox": self.sandbox,
            "projects": self.wiring.projects if "wiring" in vars(self) else [],
            **error.to_json(),
        }
        if error.__cause__ and not isinstance(error.__cause__, TpuctlError | KeyboardInterrupt):
            entry["traceback"] = traceback.format_tb(error.__cause__.__traceback__)[-8:]
        Journal(paths.home()).add(entry)
