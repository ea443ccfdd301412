"""The service's folder on its controller. HAProxy can read `proxy`, and nothing else in it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from filelock import FileLock

from tpuctl.agent.limits import SPENT_FILE
from tpuctl.clock import Clock
from tpuctl.engines.registry import engine_of
from tpuctl.errors import StateError
from tpuctl.service.ledger import Ledger
from tpuctl.service.proxy import Proxy
from tpuctl.service.proxy_config import Front, Public
from tpuctl.service.wanted import FORMAT, Wanted
from tpuctl.state.files import is_held, write_atomically
from tpuctl.state.record import Stored
from tpuctl.state.service_report import Progress

S = TypeVar("S", bound=Stored)


class Home:
    def __init__(self, folder: Path, clock: Clock) -> None:
        self.private = folder / "private"  # also the state folder of the replicas' deployments
        self.proxy = Proxy(folder / "proxy", clock)
        self.loop_lock = self.private / "loop.lock"
        self.spent_budget = folder / SPENT_FILE  # at which the watchdog deletes the controller
        self.failed_logs = self.private / "failed"  # of the replica that failed last
        self._wanted: tuple[bytes, Wanted] | None = None

    @property
    def loop_runs(self) -> bool:
        return is_held(self.loop_lock)

    @property
    def is_set(self) -> bool:
        return (self.private / "wanted.json").exists()

    def wanted(self) -> Wanted:
        stored = (self.private / "wanted.json").read_bytes()
        if not self._wanted or self._wanted[0] != stored:
            self._wanted = (stored, _read_wanted(stored))
        return self._wanted[1]

    @contextlib.contextmanager
    def changing(self, first: Wanted | None = None) -> Iterator[Wanted]:
        """Yield what is wanted, or `first` on a new controller. HAProxy has the change before it is saved."""
        path = self.private / "wanted.json"
        with FileLock(self.private / "wanted.lock"):
            wanted = first if first and not path.exists() else _read_wanted(path.read_bytes())
            yield wanted
            stored = wanted.model_dump_json().encode()
            self.proxy.configure(_front(_read_wanted(stored), self.ledger()))
            write_atomically(path, stored)

    def stop(self) -> None:
        """Keep any loop from running again, whatever becomes of HAProxy."""
        with FileLock(self.private / "wanted.lock"):
            stopped = self.wanted().model_copy(update={"is_stopped": True})
            write_atomically(self.private / "wanted.json", stopped.model_dump_json().encode())

    def ledger(self) -> Ledger:
        return self._read("ledger.json", Ledger)

    def progress(self) -> Progress:
        return self._read("progress.json", Progress)

    def save(self, state: Ledger | Progress) -> None:
        name = "ledger.json" if isinstance(state, Ledger) else "progress.json"
        write_atomically(self.private / name, state.model_dump_json().encode())

    def _read(self, name: str, model: type[S]) -> S:
        """Return a file's content. One that is missing or damaged is made anew from what is seen."""
        try:
            return model.model_validate_json((self.private / name).read_bytes())
        except (FileNotFoundError, ValueError):
            return model()


def running_revision(wanted: Wanted, ledger: Ledger) -> int:
    """Return the wanted revision or, if that has failed, the one that serves on."""
    has_failed = ledger.update_failed and ledger.attempt == wanted.attempt
    return (
        ledger.serving
        if has_failed and ledger.serving in wanted.revisions and ledger.serving
        else wanted.revision
    )


def _read_wanted(stored: bytes) -> Wanted:
    wanted = Wanted.model_validate_json(stored)
    if wanted.format > FORMAT:
        raise StateError("A newer tpuctl set this service up.", "Upgrade tpuctl, and run `tpuctl up <id>`.")
    return wanted


def _front(wanted: Wanted, ledger: Ledger) -> Front:
    servers = wanted.revisions[running_revision(wanted, ledger)].recipe.serve
    every = [server for revision in wanted.revisions.values() for server in revision.recipe.serve]
    exposure = wanted.exposure
    public = None
    if exposure and exposure.allow and wanted.tls:
        public = Public(bind=exposure.bind, port=exposure.port, tls=wanted.tls)
    return Front(
        port=wanted.port,
        public=public,
        keys=exposure.all_keys if exposure else [],
        models=[name for server in servers for name in (server.served_name, *server.adapter_names)],
        routes=sorted({route for server in every for route in engine_of(server).routes}),
        hold=wanted.rules.hold if wanted.rules.replicas.max else 0,
        replica_key=wanted.replica_key,
    )
