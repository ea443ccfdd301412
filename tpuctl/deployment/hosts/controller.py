"""A service's controller, with a method for each thing that it can be asked."""

from collections.abc import Iterator
from typing import Any

from tpuctl import errors
from tpuctl.agent.protocol import Json
from tpuctl.deployment.core.deployment import Deployment
from tpuctl.deployment.hosts.vm import Vm
from tpuctl.state import transitions
from tpuctl.state.record import Attempt, Exposure
from tpuctl.state.service_report import Report

_SECONDS = 90


class Controller:
    def __init__(self, deployment: Deployment, vm: Vm) -> None:
        self._deployment = deployment
        self._vm = vm

    def report(self, timeout: float = _SECONDS) -> Report | None:
        """Return the service's state, or None if it has not been given a recipe."""
        reply = self._ask("report", timeout)
        return Report.model_validate(reply["report"]) if reply.get("report") else None

    def catch_up(self, timeout: float = _SECONDS) -> Report | None:
        """Like `report`, and take its events and, unless a command here is changing that, its recipe."""
        deployment = self._deployment
        if report := self.report(timeout):
            deployment.apply(transitions.note_service_report, report)
            if deployment.record.has_recipe and not (
                deployment.record.awaits_guardian or deployment.is_locked_elsewhere
            ):
                deployment.apply(transitions.set_exposure, report.exposure)
                deployment.apply(transitions.take_service_recipe, report.applied)
                deployment.apply(transitions.add_replica_places, report.places)
        return report

    def require_report(self) -> Report:
        if report := self.catch_up():
            return report
        raise errors.UsageError(
            f"The controller of {self._deployment.record.name} is not set up.", "`tpuctl up <id>` does that."
        )

    def has_files(self, digests: list[str]) -> bool:
        return bool(self._ask("has_files", digests=digests)["has_them"])

    def put_files(self, digests: list[str], archive: str) -> None:
        """Take `install.files` from an archive in the deployment's folder on the VM."""
        self._ask("put_files", 1800, digests=digests, archive=archive)

    def set(self, request: Json) -> None:
        """Have the service run this recipe, and start HAProxy and the loop unless they run."""
        self._ask("set", **request)

    def scale(self, replicas: Json, by: str) -> None:
        self._ask("scale", replicas=replicas, by=by)

    def roll_back(self, by: str, token: str) -> None:
        self._ask("roll_back", by=by, token=token)

    def expose(self, exposure: Exposure | None, tls: str | None, before: Exposure | None) -> None:
        """Change the exposure and the keys, if they are still as `before`."""
        stated = [one.model_dump(mode="json") if one else None for one in (exposure, before)]
        self._ask("expose", exposure=stated[0], before=stated[1], tls=tls)

    def stop(self, timeout: float) -> list[Attempt] | None:
        """End the loop for good. Return its requests for TPUs, or None if it had none to look after."""
        attempts = self._ask("stop", timeout).get("attempts")
        return None if attempts is None else [Attempt.model_validate(one) for one in attempts]

    def saved_logs(self, timeout: float) -> dict[str, str]:
        """Return the loop's log and those of the replica that failed last, by the names of their files."""
        return dict(self._ask("saved_logs", timeout).get("logs", {}))

    def logs(self, request: Json) -> Iterator[str]:
        answer = self._vm.agent.service_logs(request)
        if problem := answer.reply.get("problem"):
            raise errors.from_json(problem)
        return answer.lines()

    def _ask(self, verb: str, timeout: float = _SECONDS, /, **details: object) -> dict[str, Any]:
        reply = self._vm.agent.service(verb, details, timeout)
        if problem := reply.get("problem"):
            raise errors.from_json(problem)
        return reply
