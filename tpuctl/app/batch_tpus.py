"""A batch on TPUs that are made for it."""

import contextlib
import functools
import re
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tpuctl.app import planner, recipes
from tpuctl.app.app import App
from tpuctl.app.batch_keeper import identities
from tpuctl.app.batch_source import Where
from tpuctl.app.batch_tpu import OwnTpu
from tpuctl.batching.heart import ABANDONED_SECONDS
from tpuctl.batching.server import Server
from tpuctl.batching.state import Identity
from tpuctl.deployment.core.deployment import Deployment
from tpuctl.deployment.summary import price_per_hour
from tpuctl.errors import TeardownError, TpuctlError, UsageError, as_error
from tpuctl.events import Event
from tpuctl.plan.resolved import Resolved
from tpuctl.plan.short_lived import short_lived
from tpuctl.recipe.loader import Overrides
from tpuctl.recipe.models import Recipe
from tpuctl.state.record import Attempt, Record

_LIFETIME = 24 * 3600
_CLAIM_SECONDS = 900  # for a TPU that is granted after the batch has died. A VM may take ten minutes to boot


class OwnTpus:
    def __init__(self, app: App, where: Where, tag: str) -> None:
        self.clock = app.context.clock
        self._app = app
        self._where = where
        self._tag = f"s{tag[1:]}" if where.sandbox else tag  # a rehearsal must not touch real leftovers
        app.nothing_bills_yet = not (self._leftovers() or app.context.store.unreadable())
        for record in self._leftovers():
            app.warn(
                f"A killed run has left {record.name}, which may be billing. This run takes it over once it "
                f"gets under way. To end it without that: tpuctl down {record.id} --force"
            )
        overrides = Overrides(where.sets, None, where.project, where.zone)
        self._recipe = _for_a_batch(recipes.load(str(where.recipe), overrides, where.skip_checks))
        self._tpus: list[OwnTpu] = []
        self._models: dict[str, Identity] = {}
        self._said: set[str] = set()
        self._speaking = threading.Lock()
        self._prices: dict[str, float | None] = {}  # by TPU

    def _leftovers(self) -> list[Record]:
        """Return the deployments that a killed run of this batch has left."""
        ours = re.compile(rf".*-{self._tag}-\d+")
        return [record for record in self._app.context.store.live() if ours.fullmatch(record.name)]

    def models(self, is_needed: bool) -> dict[str, Identity]:
        skips = self._where.skip_checks or not is_needed
        app = self._own_app("") if is_needed else App(lambda _: None)
        app.sandbox = self._app.sandbox
        has_tpu = bool(self._leftovers())  # which holds quota, so that is not checked again
        situation = planner.Situation(has_tpu=has_tpu, skip_checks=skips, run_setup=self._where.run_setup)
        with contextlib.closing(app):
            try:
                checked = planner.plan(app, self._recipe, situation)
            finally:
                self._app.findings = app.findings
        # Every TPU serves the commit that was found now, whatever the Hub has later.
        resolved = Resolved(checked.real if self._app.sandbox else checked.plan)
        servers = list(map(resolved.at_its_commits, self._recipe.serve))
        self._recipe = self._recipe.model_copy(update={"serve": servers})
        self._models = identities(resolved, self._app.sandbox)
        return self._models

    def default_among(self, served: dict[str, Identity]) -> str:
        return next(iter(served))

    @contextlib.contextmanager
    def servers(self, rows: int) -> Iterator[Sequence[Server]]:
        count = min(self._where.tpus or 1, rows)
        stem = f"{self._recipe.name[:26].rstrip('-')}-{self._tag}"
        names = [f"{stem}-{number}" for number in range(1, count + 1)]
        limits = self._recipe.limits
        if limits.budget:  # it is for the whole batch
            limits = limits.model_copy(update={"budget": max(round(limits.budget / max(count, 1), 2), 0.01)})
        for number, name in enumerate(names, start=1):
            app = self._own_app(f"{number}: " if count > 1 else "")
            recipe = self._recipe.model_copy(update={"name": name, "limits": limits})
            self._tpus.append(OwnTpu(app, Server(name), recipe, self._where.run_setup, self._models))
        wanted = [tpu.server for tpu in self._tpus]
        for name in {record.name for record in self._leftovers()} - set(names):
            self._tpus.append(OwnTpu(self._own_app(""), Server(name), None))
            self._tpus[-1].server.released.set()
        if count > 1:
            self._app.say(f"It asks for {count} such TPUs. Each is deleted once no work is left for it.")
        self._app.nothing_bills_yet = False
        with self._deleted_afterwards():
            for tpu in self._tpus:
                tpu.start()
            yield wanted

    @contextlib.contextmanager
    def _deleted_afterwards(self) -> Iterator[None]:
        try:
            yield
        except BaseException as cause:
            error = as_error(cause)
            self._delete(error)
            error.billing = False
            error.aftermath = "The batch's TPUs are deleted, and nothing of it is billing."
            raise error from error.__cause__
        self._delete(None)
        self._app.nothing_bills_yet = True

    def _delete(self, cause: TpuctlError | None) -> None:
        """Delete every TPU. Raise unless that is confirmed."""
        for tpu in self._tpus:
            tpu.cause = cause
            tpu.server.released.set()
        with contextlib.suppress(KeyboardInterrupt):  # a second Ctrl-C
            for tpu in self._tpus:
                tpu.has_ended.wait()
        for tpu in self._tpus:
            tpu.close()
        doubts = [tpu.undeleted.message for tpu in self._tpus if tpu.undeleted]
        unread = [error.message for error in self._app.context.store.unreadable()] if doubts else []
        records = [record for tpu in self._tpus for record in tpu.records()]
        latest = {one.id: one for one in [*self._leftovers(), *records]}.values()
        left = [one for one in latest if one.state != "deleted" or one.may_live_on]
        if left or unread:
            messages = [*([cause.message] if cause else []), *doubts, *(one.may_live_on for one in records)]
            error = TeardownError(
                "\n".join(filter(None, messages)) or "The deletion of the batch's TPUs is not confirmed.",
                "\n".join(f"To end it and be sure: tpuctl down {one.id} --force" for one in left),
            )
            error.aftermath = f"May still be billing: {', '.join(one.name for one in left) or 'a TPU'}."
            raise error

    def dollars(self) -> dict[str, float | None]:
        spent: dict[str, float | None] = {}
        for record in [record for tpu in self._tpus for record in tpu.records()]:
            for attempt in record.resources:
                if attempt.granted_at:
                    until = attempt.end.at if attempt.end else self.clock.now()
                    hours = max((until - attempt.granted_at).total_seconds(), 0) / 3600
                    price = self._price_of(Deployment(self._app.context, record), attempt)
                    spent[attempt.resource_id] = price and price * hours
        return spent

    def _price_of(self, deployment: Deployment, attempt: Attempt) -> float | None:
        if attempt.resource_id not in self._prices:
            given = self._where.price
            self._prices[attempt.resource_id] = (
                price_per_hour(deployment, attempt) if given is None else given
            )
        return self._prices[attempt.resource_id]

    def _own_app(self, prefix: str) -> App:
        app = App(functools.partial(self._pass_on, prefix))
        app.sandbox = self._app.sandbox
        return app

    def _pass_on(self, prefix: str, event: Event) -> None:
        """Show a TPU's steps under its number, and what every TPU says of the recipe only once."""
        with self._speaking:
            if event.kind == "checks" and self._tpus:
                return
            if not (event.status or event.deployment):
                gist = event.text[:60]  # a check that is skipped says so at its end
                if gist in self._said:
                    return
                self._said.add(gist)
            self._app.emit(replace(event, title=prefix + event.title) if event.status else event)


def _for_a_batch(recipe: Recipe) -> Recipe:
    """Return the recipe with limits that end a TPU which the batch has lost track of."""
    if not recipe.serve:
        raise UsageError(f"{recipe.name} serves no model.", "Add `serve` to the recipe.")
    if recipe.service:
        raise UsageError(
            "--recipe makes TPUs of the batch's own, and this recipe has `service`.",
            "Leave it out with --set service=, or give a running service to --on.",
        )
    if recipe.tpu.existing:
        raise UsageError(
            "--recipe makes TPUs and deletes them, and this recipe has `tpu.existing`.",
            "Make a deployment of it, and give that to --on.",
        )
    limits = short_lived(recipe, recipe.name, _LIFETIME).limits
    shorter = {"claim": min(limits.claim, _CLAIM_SECONDS)}
    if all(server.kind.reports_activity for server in recipe.serve):
        shorter["idle"] = min(limits.idle or ABANDONED_SECONDS, ABANDONED_SECONDS)
    tpu = recipe.tpu.model_copy(update={"on_preempt": "fail"})  # the batch itself replaces it
    return recipe.model_copy(update={"limits": limits.model_copy(update=shorter), "tpu": tpu})
