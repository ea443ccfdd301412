"""The real loop, policy and commands, over modelled TPUs and a modelled HAProxy, on a clock that jumps."""

import math
from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime
from types import SimpleNamespace

from tests.support.cloud import FakeClock
from tests.support.services import Commands, make_folders
from tpuctl.agent.limits import DEADLINE_KEY
from tpuctl.clock import rfc3339
from tpuctl.errors import CapacityError, PreemptedError, ServerError, StateError
from tpuctl.service.errands import Errands
from tpuctl.service.home import Home
from tpuctl.service.ledger import Ledger
from tpuctl.service.loop import Loop
from tpuctl.service.placing import Place
from tpuctl.service.proxy import Traffic
from tpuctl.service.proxy_config import Backend
from tpuctl.state.service_report import Progress

FAILING = "org/fails"  # a model whose server never starts


@dataclass
class Tpu:
    id: str
    place: Place
    model: str
    requested_at: float
    granted_at: float | None = None
    deadline: datetime | None = None
    run_duration: int | None = None
    is_preempted: bool = False
    is_frozen: bool = False
    has_expired: bool = False
    deleting_since: float | None = None
    is_ready: bool = False
    intent: str = "up"
    answers: list = field(default_factory=list)  # when each one under way ends

    @property
    def bills(self):
        return self.granted_at is not None and not (self.is_preempted or self.has_expired)

    @property
    def answers_checks(self):
        return self.is_ready and self.bills and not self.is_frozen


class ModelledProxy:
    def __init__(self, service, folder):
        self.folder = folder
        self.backends = {}
        self._service = service

    def add(self, replica, name, address, port):
        self.backends[replica] = Backend(slot="", name=name, address=address, port=port)

    def drain(self, replica):
        self.backends[replica].is_draining = True

    def remove(self, replica):
        del self.backends[replica]
        tpu = self._service.tpus[replica]
        self._service.cut += len(tpu.answers) if tpu.answers_checks else 0

    def configure(self, front):
        self.front = front

    def write(self, name, text):
        (self.folder / name).write_text(text)

    def sync(self):
        pass

    @property
    def usable(self):
        tpus = self._service.tpus
        return [
            tpus[one]
            for one, backend in self.backends.items()
            if tpus[one].answers_checks and not backend.is_draining
        ]

    def traffic(self):
        service = self._service
        healthy = {replica for replica in self.backends if service.tpus[replica].answers_checks}
        requests = Counter({replica: len(service.tpus[replica].answers) for replica in healthy})
        return Traffic(healthy, requests, 0 if self.usable else service.load)


class QuickHome(Home):
    """It keeps the loop's files in memory, as they would be on the disk."""

    def __init__(self, folder, clock):
        super().__init__(folder, clock)
        self.saved = {Ledger: "{}", Progress: "{}"}

    def save(self, state):
        self.saved[type(state)] = state.model_dump_json()

    def ledger(self):
        return Ledger.model_validate_json(self.saved[Ledger])

    def progress(self):
        return Progress.model_validate_json(self.saved[Progress])


class SimulatedService:
    """It is also the `Replicas` of its loop. A call that would take long fails as one that may pass."""

    def __init__(self, folder, recipe, *, step=10, grant_seconds=60, start_seconds=300, delete_seconds=60):
        make_folders(folder)
        self.clock = FakeClock()
        self.step = step
        self.grant_seconds = grant_seconds
        self.start_seconds = start_seconds
        self.delete_seconds = delete_seconds
        self.tpus = {}
        self.bought = []
        self.out_of_stock = set()  # places, or kinds of capacity
        self.load = 0  # requests under way
        self.answer_seconds = 30
        self.cut = 0
        self.deadline = None
        self.home = QuickHome(folder, self.clock)
        self.proxy = self.home.proxy = ModelledProxy(self, folder / "proxy")
        self.commands = Commands(self.home, self.clock)
        self.commands.up(recipe)
        self.each_step = lambda: None
        self.restart_loop()

    @property
    def now(self):
        return self.clock.seconds

    @property
    def ready(self):
        return self.proxy.usable

    def restart_loop(self):
        context = SimpleNamespace(clock=self.clock, say=lambda _: None, warn=self._warn)
        errands = Errands(self.clock, lambda work: work())
        self.loop = Loop(
            context, self.home, self, errands, lambda: {DEADLINE_KEY: rfc3339(self.deadline) or ""}
        )

    def run(self, seconds):
        for _ in range(math.ceil(seconds / self.step)):
            self.clock.seconds += self.step
            self._move_on()
            if self.loop:
                self.loop.tick()
            self.each_step()

    def events(self, kind):
        return [event.reason for event in self.commands.report().events if event.kind == kind]

    def _move_on(self):
        for tpu in self.tpus.values():
            ends = [tpu.deadline.timestamp() if tpu.deadline else math.inf]
            ends += [tpu.granted_at + tpu.run_duration] if tpu.granted_at and tpu.run_duration else []
            tpu.has_expired |= min(ends) < self.now
            tpu.answers = [end for end in tpu.answers if end > self.now and tpu.answers_checks]
        usable = self.proxy.usable
        for _ in range(self.load - sum(len(tpu.answers) for tpu in self.tpus.values()) if usable else 0):
            min(usable, key=lambda tpu: len(tpu.answers)).answers.append(self.now + self.answer_seconds)

    def _warn(self, text):
        assert "Unexpected" not in text, text

    # What the loop calls

    def recorded(self):
        return []

    def listed(self):
        return [], []

    def new_name(self):
        self.bought.append(None)
        return f"{len(self.bought):08x}", f"svc-{len(self.bought)}"

    def record(self, replica):
        if not (tpu := self.tpus.get(replica)):
            return None
        granted = tpu.granted_at and datetime.fromtimestamp(tpu.granted_at, UTC)
        return SimpleNamespace(
            id=replica,
            intent=tpu.intent,
            state="starting" if granted else "queued",
            hosts=[replica] if granted else [],
            resources=[replica],
            wanted=[replica],
            deadline=tpu.deadline,
            has_recipe=True,
            effective_json={"limits": {"queue": 7200, "ready": 3600}},
            current=SimpleNamespace(run_duration=tpu.run_duration, granted_at=granted),
            exposure=SimpleNamespace(bind="10.0.0.2", port=8443),
            pins={},
            model_facts={},
        )

    def bring_up(self, replica, member, seconds_left):
        wanted = self.home.wanted()
        if replica not in self.tpus:
            model = wanted.revisions[member.revision].recipe.serve[0].model
            self.tpus[replica] = self.bought[int(replica, 16) - 1] = Tpu(
                replica, member.place, model, self.now
            )
        tpu = self.tpus[replica]
        if tpu.granted_at is None and self.now - tpu.requested_at >= self.grant_seconds:
            if {tpu.place, tpu.place.capacity} & self.out_of_stock:
                raise CapacityError("There is no more capacity.")
            tpu.granted_at = self.now
            tpu.run_duration = 7 * 86400 if tpu.place.capacity == "flex-start" else None
            tpu.deadline = datetime.fromtimestamp(self.now + min(wanted.rules.lease, seconds_left), UTC)
        if tpu.is_preempted:
            raise PreemptedError("Google has preempted it.")
        if tpu.granted_at is None or self.now - tpu.granted_at < self.start_seconds:
            raise StateError("Not yet.")
        if tpu.model == FAILING or tpu.has_expired or tpu.is_frozen:
            raise ServerError("The server exited with status 1.")
        tpu.is_ready = True
        return self.record(replica)

    def look(self, replica):
        tpu = self.tpus[replica]
        state = "preempted" if tpu.is_preempted else "deleted" if tpu.has_expired else "unknown"
        return SimpleNamespace(state=state, node=tpu.bills, diagnosis=None, detail="It does not answer.")

    def renew(self, replica, until):
        self.tpus[replica].deadline = until

    def cancel(self, replica, reason):
        self.tpus[replica].intent = "down"

    def delete(self, replica, keeps_logs):
        if tpu := self.tpus.get(replica):
            tpu.deleting_since = tpu.deleting_since or self.now
            if tpu.granted_at and self.now - tpu.deleting_since < self.delete_seconds:
                raise StateError("Not yet.")

    def forget(self, replica):
        self.tpus.pop(replica, None)
