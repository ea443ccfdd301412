"""Controllers in a `World`: the real loop and real replicas, on its fake VMs, with no HAProxy."""

import contextlib
import functools
from collections import Counter

from filelock import FileLock

from tests.support.cloud import PROJECT, TOKEN
from tests.support.in_process import Direct
from tests.support.services import make_folders
from tpuctl.cloud.credentials import with_renewable_token
from tpuctl.cloud.provider import Target
from tpuctl.deployment.core import labels
from tpuctl.deployment.core.context import Context
from tpuctl.errors import TpuctlError
from tpuctl.service import replica_logs, shipping
from tpuctl.service.control import Control
from tpuctl.service.errands import Errands
from tpuctl.service.home import Home
from tpuctl.service.loop import Loop
from tpuctl.service.proxy import Proxy, Traffic
from tpuctl.service.replicas import Replicas
from tpuctl.state.store import Store

RECIPE = """
tpu: {type: v6e-1, zones: [us-east5-a, us-east5-b], capacity: spot}
install: {method: none, check_devices: false}
serve: {model: /models/tiny, name: m}
service: {replicas: 2}
"""


class _EndedProcess:
    def poll(self):
        return 0


class Controllers:
    """A loop makes one tick whenever its controller is asked something, and in `run`."""

    def __init__(self, world, patch):
        self.world = world
        self.loop_calls = []  # to Google
        self.warnings = []
        self._loops = {}
        self._locks = {}
        self._clock = world.google.clock
        world.recipe.write_text(RECIPE)
        world.vms.intercept = self._intercept
        world.vms.succeed("install", result={"summary": "installed"})
        world.google.on_close.append(lambda: [lock.release() for lock in self._locks.values()])
        patch.setattr(shipping, "archive", lambda: b"")
        patch.setattr(shipping, "constraints", list)
        patch.setattr(shipping.transfer, "put_bytes", lambda *_: None)
        patch.setattr(Replicas, "get", lambda *_: (200, ""))
        patch.setattr(Proxy, "traffic", lambda proxy: self._traffic(proxy))
        patch.setattr(Proxy, "_reload", lambda _: True)
        patch.setattr(Proxy, "_tell_workers", lambda *_: None)

    @property
    def replicas(self):
        return [one for one in self.world.google.resources if labels.replica_of(labels_of(one))]

    @property
    def vms(self):
        return [vm for vm in self.world.vms.all if vm.queued.is_plain_vm and vm.queued.state == "ACTIVE"]

    @property
    def home(self):
        return self._home(self.vms[0])

    @property
    def left(self):
        """Everything that the cloud has."""
        cloud = self.world.google.cloud
        return [*(one.id for one in cloud.resources), *cloud.firewalls, *cloud.addresses]

    def run(self, seconds, step=5):
        end = self._clock.seconds + seconds
        while self._clock.seconds < end:
            self._clock.pass_time(step)
            self.world.google.cloud.advance()
            for vm in self.vms:
                self._tick(vm)

    def restart_loop(self):
        self._loops.clear()

    def delete_controller(self):
        cloud = self.world.google.cloud
        for vm in self.vms:
            cloud.delete(vm.queued, force=True)
        self.world.wait(60)

    def _home(self, vm):
        if not (vm.home / "service").exists():
            make_folders(vm.home / "service")
        return Home(vm.home / "service", self._clock)

    def _intercept(self, operation, request, answer):
        if operation != "service":
            return answer()
        vm = self.world.vms._answering
        control = Control(self._home(vm), self._clock)
        if request["verb"] == "saved_logs":
            return {"logs": replica_logs.saved(self._home(vm))}
        with self.world.vms.free_for_others():
            self._tick(vm)
        try:
            reply = control.answer(request["verb"], request["details"])
        except TpuctlError as error:
            return {"problem": error.to_json()}
        return control.answer("requests", {}) if request["verb"] == "stop" else reply

    def _tick(self, vm):
        home = self._home(vm)
        if not home.is_set or home.wanted().is_stopped or vm.queued.state != "ACTIVE":
            return
        if vm not in self._locks:
            self._locks[vm] = FileLock(home.loop_lock, thread_local=False)
            self._locks[vm].acquire()
        with self._as_another_machine():
            if vm not in self._loops:
                self._loops[vm] = self._new_loop(vm, home)
            self._loops[vm].tick()

    @contextlib.contextmanager
    def _as_another_machine(self):
        """A kill that is meant for the user's command does not strike the loop."""
        world = self.world
        effects_left, world.effects_left = world.effects_left, None
        first = len(world.google.seen)
        try:
            yield
        finally:
            world.effects_left = effects_left
            self.loop_calls += world.google.seen[first:]

    def _new_loop(self, vm, home):
        def emit(event):
            assert "Unexpected" not in event.text, event.text
            self.warnings += [event.text] if event.kind == "warning" else []

        login = with_renewable_token(TOKEN, "controller@my-project.iam.gserviceaccount.com")
        cloud = functools.cache(lambda _: Direct(self.world).serving(self.world.google.provider(login)))
        context = Context(Store(home.private), self._clock, emit, cloud, lambda *_: _EndedProcess())
        replicas = Replicas(context, Target(PROJECT, self.world.google.endpoint), home)
        errands = Errands(self._clock, lambda work: work())
        return Loop(context, home, replicas, errands, lambda: vm.queued.metadata)

    def _traffic(self, proxy):
        running = {labels_of(one)[labels.ID] for one in self.replicas if one.state == "ACTIVE"}
        return Traffic(running & proxy.backends.keys(), Counter())


def labels_of(queued):
    return queued.spec["node"].get("labels", {})
