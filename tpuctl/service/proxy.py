"""The running HAProxy: its files, its replicas and its counts. The loop and commands both change it."""

import contextlib
import csv
import re
import socket
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock

from tpuctl.agent.protocol import fingerprint
from tpuctl.clock import Clock
from tpuctl.errors import ServerError
from tpuctl.service import proxy_config
from tpuctl.service.proxy_config import CONFIG_FILE, SLOTS, Backend, Front
from tpuctl.state.files import write_atomically
from tpuctl.state.record import Stored

_MASTER_SOCKET = "sockets/master"
_RELOAD_SECONDS = 20
_READABLE_BY_ITS_GROUP = 0o640


class ProxyDownError(ServerError):
    """HAProxy does not answer. It reads its files when it starts, so no change is lost."""


class _State(Stored):
    front: Front | None = None
    backends: dict[str, Backend] = {}  # by the replica's id
    loaded: str = (
        ""  # a digest of what needs a reload. An upgraded tpuctl may render the same front otherwise
    )


@dataclass
class Traffic:
    """What HAProxy sees. After a reload, the old process goes on with its answers, and is counted too."""

    healthy: set[str] = field(default_factory=set)  # replicas, by id
    requests: Counter[str] = field(default_factory=Counter)  # under way, by the replica's id
    held: int = 0
    counters: dict[str, dict[str, int]] = field(default_factory=dict)  # by process, since its start


class Proxy:
    def __init__(self, folder: Path, clock: Clock) -> None:
        self.folder = folder
        self._clock = clock

    @property
    def backends(self) -> dict[str, Backend]:
        return self._load().backends

    def configure(self, front: Front) -> None:
        """Change what clients see. If HAProxy refuses that, raise and keep it as it was."""
        with self._changing() as state:
            state.front = front

    def add(self, replica: str, name: str, address: str, port: int) -> None:
        with self._changing() as state:
            taken = {backend.slot for other, backend in state.backends.items() if other != replica}
            known = state.backends.get(replica)
            slot = known.slot if known else next(slot for slot in SLOTS if slot not in taken)
            state.backends[replica] = Backend(slot=slot, name=name, address=address, port=port)

    def drain(self, replica: str) -> None:
        with self._changing() as state:
            if replica in state.backends:
                state.backends[replica].is_draining = True

    def remove(self, replica: str) -> None:
        """Take a replica out. Its requests that have had no byte go to another, and the rest are cut."""
        with self._changing() as state:
            state.backends.pop(replica, None)

    def traffic(self) -> Traffic:
        by_slot = {backend.slot: replica for replica, backend in self.backends.items()}
        found = Traffic()
        for age, worker in enumerate(self._workers()):
            page = self._ask(f"@!{worker} show stat")
            if not page.startswith("# pxname"):
                if not age:
                    raise ProxyDownError("HAProxy's process does not answer.")
                continue  # it has just ended
            rows = {(row["# pxname"], row["svname"]): row for row in csv.DictReader(page.splitlines())}
            for slot, replica in by_slot.items():
                found.requests[replica] += int(rows["replicas", slot]["scur"])
                if not age and rows["links", slot]["status"].startswith(("UP", "DRAIN")):
                    found.healthy.add(replica)
            let_in = int(rows["door", "FRONTEND"]["scur"])
            found.held += int(rows["waiting", "BACKEND"]["scur"]) - let_in
            found.counters[worker] = _counters(rows, self._ask(f"@!{worker} show table usage"))
        found.held = max(found.held, 0)
        return found

    def sync(self) -> None:
        """Tell HAProxy of every replica and key again, in case that a change was cut short."""
        with self._lock():
            state = self._load()
            if state.loaded == fingerprint(_fixed_part(state)):
                self._write_files(state)
            self._tell_workers(state, None)

    def write(self, name: str, text: str) -> None:
        path = self.folder / name
        if not path.exists() or path.read_bytes() != text.encode():
            write_atomically(path, text.encode(), _READABLE_BY_ITS_GROUP)

    def _lock(self) -> FileLock:
        return FileLock(self.folder / "lock")

    def _load(self) -> _State:
        path = self.folder / "state.json"
        return _State.model_validate_json(path.read_bytes()) if path.exists() else _State()

    @contextlib.contextmanager
    def _changing(self) -> Iterator[_State]:
        with self._lock():
            before = self._load()
            state = before.model_copy(deep=True)
            yield state
            earlier_files = {name: self._read(name) for name in self._files(state)}
            self._write_files(state)
            state.loaded = fingerprint(_fixed_part(state))
            with contextlib.suppress(ProxyDownError):
                if state.loaded != before.loaded and not self._reload():
                    for name, text in earlier_files.items():
                        self.write(name, text)
                    self._reload()
                    raise ServerError(
                        "HAProxy does not start with this change, so it serves on without it.",
                        "The port may be taken. Look with: tpuctl logs <id> --step access",
                    )
                self._tell_workers(state, before)
            write_atomically(self.folder / "state.json", state.model_dump_json().encode())

    def _read(self, name: str) -> str:
        path = self.folder / name
        return path.read_bytes().decode() if path.exists() else ""

    def _write_files(self, state: _State) -> None:
        for name, text in self._files(state).items():
            self.write(name, text)

    def _files(self, state: _State) -> dict[str, str]:
        assert state.front
        files = proxy_config.fixed_files(state.front)
        for name, entries in proxy_config.maps(state.front, state.backends).items():
            files[name] = "".join(f"{key} {value}\n" for key, value in entries.items())
        return {**files, CONFIG_FILE: proxy_config.render(state.front, state.backends)}

    def _reload(self) -> bool:
        """Return whether a new process has taken over. The old one finishes its answers."""
        before = self._workers()[0]
        self._ask("reload")
        for _ in self._clock.polls(_RELOAD_SECONDS, slowest=0.2):
            with contextlib.suppress(ProxyDownError):
                if self._workers()[0] != before:
                    return True
                if re.search(r"\[failed: [1-9]", self._ask("show proc")):
                    break
        return False

    def _tell_workers(self, state: _State, before: _State | None) -> None:
        """Apply the replicas and the maps. An old process gets them too, for its idle connections."""
        assert state.front
        now = {backend.slot: backend for backend in state.backends.values()}
        earlier = {backend.slot: backend for backend in before.backends.values()} if before else {}
        changed = [slot for slot in SLOTS if not before or now.get(slot) != earlier.get(slot)]
        for worker in self._workers():
            commands = [line for slot in changed for line in _server_commands(slot, now.get(slot))]
            for name, entries in proxy_config.maps(state.front, state.backends).items():
                commands += _map_commands(name, entries, self._ask(f"@!{worker} show map {name}"))
            for command in commands:
                self._ask(f"@!{worker} {command}")

    def _workers(self) -> list[str]:
        """Return the ids of HAProxy's processes, the present one first."""
        workers = re.findall(r"^(\d+) +worker\b", self._ask("show proc"), re.MULTILINE)
        if not workers:
            raise ProxyDownError("HAProxy has no process that serves.")
        return workers

    def _ask(self, command: str) -> str:
        try:
            with socket.socket(socket.AF_UNIX) as master:
                master.settimeout(10)
                master.connect(str(self.folder / _MASTER_SOCKET))
                master.sendall(f"{command}; quit\n".encode())
                with master.makefile(errors="replace") as answer:
                    return answer.read()
        except OSError as error:
            if command == "reload" and isinstance(error, ConnectionResetError):
                return ""
            raise ProxyDownError(f"HAProxy does not answer: {error.strerror or error}.") from None


def _fixed_part(state: _State) -> object:
    return state.front and (proxy_config.fixed_files(state.front), proxy_config.render(state.front, {}))


def _server_commands(slot: str, backend: Backend | None) -> list[str]:
    link = f"links/{slot}"
    if not backend:
        return [f"set server {link} state maint", f"shutdown sessions server {link}"]
    return [
        f"set server {link} addr {backend.address} port {backend.port}",
        f"set server replicas/{slot} weight {proxy_config.weight_of(backend)}",
        f"set server {link} state ready",
    ]


def _map_commands(name: str, wanted: Mapping[str, str], shown: str) -> list[str]:
    held = dict(re.findall(r"^0x\w+ (\S+) (\S+)$", shown, re.MULTILINE))
    commands = [f"del map {name} {key}" for key in held if key not in wanted]
    for key, value in wanted.items():
        if held.get(key) != value:
            commands.append(f"{'set' if key in held else 'add'} map {name} {key} {value}")
    return commands


def _counters(rows: Mapping[tuple[str, str], Mapping[str, str]], usage: str) -> dict[str, int]:
    counters = {f"key {key}": int(count) for key, count in re.findall(r" key=(\S+) .*\bgpc0=(\d+)", usage)}
    fronts = [rows[name, "FRONTEND"] for name in ("public", "private") if (name, "FRONTEND") in rows]
    for codes in ("2xx", "4xx", "5xx"):
        counters[f"status {codes}"] = sum(int(row[f"hrsp_{codes}"]) for row in fronts)
    counters["forwarded"] = sum(int(rows[name, "BACKEND"]["stot"]) for name in ("replicas", "waiting"))
    return counters
