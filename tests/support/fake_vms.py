"""VMs inside the test's process: the real agent answers from a folder, and its tasks only pretend to run."""

import contextlib
import itertools
import json
import shutil
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

from tpuctl.agent import gateway, google_cloud, guard, job_tpu, jobs, main, secrets, servers, tasks
from tpuctl.agent.layout import Layout, read_json, weights_folder
from tpuctl.agent.logs import LogReader
from tpuctl.agent.machine import UNPRIVILEGED
from tpuctl.agent.protocol import VERSION, AgentError
from tpuctl.agent.tasks import Task
from tpuctl.recipe.accelerators import hosts_of

HOST_KEY = "ssh-ed25519 AAAAhostkey"
COMMIT, DIGEST = "c" * 40, "sha256:" + "d" * 64
JOB_OUTPUT = "out.txt"  # each script leaves its job's id there
_ALIVE_FILE = "alive"


@dataclass
class Course:
    """How a task goes."""

    seconds: float = 0
    error: AgentError | None = None
    log: str = ""
    result: dict | None = None


class FakeVms:
    """The cloud's machines. A test names a task as `logs --step` does: `install`, `weights`, `server`."""

    def __init__(self, clock, patch):
        self.folder = Path(tempfile.mkdtemp(prefix="tpuctl-vms-"))
        self.clock = clock
        self.watchdog = {
            "running": True,
            "may_delete": True,
            "account": "vm@example.com",
            "knows_budgets": True,
        }
        self.started = []  # the names of tasks, in order
        self.calls = []  # (operation, request)
        self.intercept = None  # (operation, request, answer): may reply in the agent's place
        self.serve = serve  # (spec, path, body) -> (status, text)
        self.on_connect = lambda address: None
        self.sleep = clock.sleep  # for a call that waits on the VM
        self.host_key = HOST_KEY  # that the VMs show
        self._courses = {}
        self._by_port = {}
        self._ports = itertools.count(1)
        self._lock = threading.RLock()  # a slice's hosts are called side by side
        self._answering = None
        patch.setenv(UNPRIVILEGED, "1")
        patch.setattr(tasks, "subprocess", SimpleNamespace(Popen=self._start_task, DEVNULL=None))
        patch.setattr(Task, "alive", lambda task: (task.folder / _ALIVE_FILE).exists())
        patch.setattr(Task, "stop", _ending_first(Task.stop))
        patch.setattr(guard, "report", lambda _: self._watchdog_report())
        patch.setattr(gateway, "_reload", lambda _: {"running": {}})
        patch.setattr(servers, "request", self._request)
        patch.setattr(job_tpu, "holders", list)
        patch.setattr(job_tpu, "started_over_ssh", list)
        patch.setattr(jobs, "holders", list)
        patch.setattr(google_cloud, "attributes", lambda: self._answering.queued.metadata)

    @property
    def all(self):
        return list(self._by_port.values())

    def at(self, port):
        return self._by_port.get(port)

    def fail(self, name, message="It exited with status 1.", log="", seconds=0, **details):
        """From now on this task fails. `details` are AgentError's `hint`, `kind` and `cause`."""
        kind = details.pop("kind", "server" if name in ("server", "ray") else "install")
        self._courses[name] = Course(seconds, AgentError(message, kind=kind, **details), log)

    def succeed(self, name, seconds=0, log="", result=None):
        """From now on this task ends well, or gets healthy, after that long on the test's clock."""
        self._courses[name] = Course(seconds, None, log, result)

    def course_of(self, task):
        return self._courses.get(task.name) or self._courses.get(_short_name(task), Course())

    def boot(self, queued):
        if not queued.ssh_ports:
            hosts = range(hosts_of(queued.spec["node"]["acceleratorType"]))
            queued.ssh_ports = [next(self._ports) for _ in hosts]
            queued.host_keys = [HOST_KEY for _ in hosts]
            for port in queued.ssh_ports:
                self._by_port[port] = FakeVm(self, queued, self.folder / f"vm-{port}")

    def halt(self, queued):
        for port in queued.ssh_ports:
            self._by_port[port].halt()

    def destroy(self, queued):
        self.halt(queued)
        for port in queued.ssh_ports:
            shutil.rmtree(self._by_port.pop(port).home)

    def close(self):
        shutil.rmtree(self.folder)

    def answer(self, vm, deployment, operation, request):
        """Return the agent's reply, as it would go over the wire."""
        assert request["protocol"] == VERSION
        with self._lock:
            self._answering = vm
            self.calls.append((operation, request))

            def by_the_agent():
                return vm.answer(deployment, operation, request)

            try:
                return self.intercept(operation, request, by_the_agent) if self.intercept else by_the_agent()
            except AgentError as error:
                return {"error": error.to_json()}

    @contextlib.contextmanager
    def free_for_others(self):
        """Let other threads call VMs, from inside an `intercept`."""
        self._lock.release()
        try:
            yield
        finally:
            self._lock.acquire()

    def _watchdog_report(self):
        return {**self.watchdog, "first_boot": self._answering.queued.granted}

    def _start_task(self, argv, **_):
        deployment, group, name = argv[-3:]
        task = Task(self._answering.layout(deployment), group, name)
        self.started.append(_short_name(task))
        self._answering.begin(task)

    def _request(self, task, path, body, timeout):
        if not (task.alive() and task.state().get("detail") == "serving"):
            raise AgentError(f"The server did not answer {path}: Connection refused.", kind="server")
        status, text = self.serve(task.spec(), path, body)
        return {"status": status, "text": text}


class FakeVm:
    def __init__(self, vms, queued, home):
        self.queued = queued
        self.home = home
        self.boots = 1
        self._vms = vms
        self._layouts = {}
        self._unfinished = {}  # by the task's folder: the task, its course and when it began
        home.mkdir(parents=True)

    def layout(self, deployment):
        if deployment not in self._layouts:
            layout = self._layouts[deployment] = Layout(deployment)
            for name, path in vars(layout).items():
                if isinstance(path, Path):
                    setattr(layout, name, self.home / path.relative_to(Path.home()))
        return self._layouts[deployment]

    def tasks(self, group):
        """Of every deployment on it."""
        folders = sorted(self.home.glob(f".tpuctl/*/{group}/*"))
        return [Task(self.layout(folder.parents[1].name), group, folder.name) for folder in folders]

    def halt(self):
        self.boots += 1
        for mark in self.home.glob(f".tpuctl/*/*/*/{_ALIVE_FILE}"):
            mark.unlink()

    def answer(self, deployment, operation, request):
        layout = self.layout(deployment)
        layout.prepare()
        self._advance()
        if operation == "claim":
            guard.touch(layout, request)
            return guard.report(layout)
        if operation == "logs":
            log = LogReader(Task(layout, request["group"], request["name"]).log)
            return {"streamed": log.tail(request["tail"]).decode()}
        if operation == "holders":
            return {"holders": []}
        if operation == "gauges":
            return {"metrics": dict.fromkeys(request["names"], 0), "at": 0, "hbm": None, "servers": 1}
        assert operation not in ("tunnel", "facts"), f"a fake VM has no {operation}"
        if operation == "job_output":  # the connection has waited
            request = {**request, "wait": 0}
        return main.perform(layout, operation, request)

    def begin(self, task):
        (task.folder / _ALIVE_FILE).touch()
        self._unfinished.pop(task.folder, None)
        self._unfinished[task.folder] = (task, self._vms.course_of(task), self._vms.clock.monotonic())

    def _advance(self):
        for task, course, began in list(self._unfinished.values()):
            if not task.alive() or self._move_on(task, course, self._vms.clock.monotonic() - began):
                del self._unfinished[task.folder]

    def _move_on(self, task, course, seconds):
        """Return whether the task has reached its last state."""
        spec = task.spec()
        needed = [*spec["uses"], *spec["after"]] if task.group == "steps" else []
        earlier = {Task(task.layout, "steps", name).state()["status"] for name in needed}
        if "running" in earlier:
            return False
        if earlier - {"done"}:
            _end(task, {"status": "blocked"})
            return True
        redact = secrets.Redactor(secrets.load(task.layout).values())
        task.log.write_text("".join(f"{redact(line)}\n" for line in course.log.splitlines()))
        task.update({"waiting": False, "detail": "starting" if task.group == "servers" else ""})
        if seconds < course.seconds:
            return False
        if course.error:
            _end(task, {"status": "failed", "error": course.error.to_json()})
        elif task.group in ("steps", "jobs"):
            _end(task, {"status": "done", "result": {**_result(task), **(course.result or {})}})
        elif task.group == "cluster":
            task.update({"joined": spec["hosts"]})
        else:
            task.update({"detail": "serving"})
        return True


def serve(spec, path, body):
    """Answer as a vLLM that was started with this spec."""
    argv = spec["argv"]
    if path == "/v1/models" and "--served-model-name" in argv:
        model = {"id": argv[argv.index("--served-model-name") + 1], "root": argv[argv.index("serve") + 1]}
        return 200, json.dumps({"data": [model]})
    if not body:
        return 200, ""
    words = {"content": "Paris."}
    is_chat = "messages" in body
    if body.get("stream"):
        chunk = json.dumps({"choices": [{"delta": words} if is_chat else {"text": " Paris."}]})
        return 200, f"data: {chunk}\n\ndata: [DONE]\n\n"
    return 200, json.dumps({"choices": [{"message": words} if is_chat else {"text": " Paris."}]})


def server_for(layout, model):
    """Return the running server that the tunnel would lead a request for this model to."""
    running = [task for task in Task.all(layout, "servers") if task.alive()]
    route = read_json(layout.root / "gateway.json", {}).get("models", {}).get(model)
    return next((task for task in running if not route or task.spec()["port"] == route["port"]), None)


def _short_name(task):
    if task.group == "servers":
        return "server"
    if task.name.startswith("job-"):
        return "job"
    return "weights" if task.name.startswith("weights-") else task.name


def _ending_first(stop):
    def end_and_stop(task):
        (task.folder / _ALIVE_FILE).unlink(missing_ok=True)
        stop(task)

    return end_and_stop


def _end(task, outcome):
    task.update(outcome)
    (task.folder / _ALIVE_FILE).unlink()


def _result(task):
    spec = task.spec()
    params = spec.get("params", {})
    match spec["kind"]:
        case "docker":
            digest = spec["hints"].get("digest") or f"{params['image'].partition(':')[0]}@{DIGEST}"
            return {"digest": digest, "summary": params["image"]}
        case "source":
            return {"commits": spec["hints"].get("commits") or [COMMIT for _ in params["sources"]]}
        case "devices":
            servers.stop_all(task.layout)
            count = params["count"] or 1
            return {"devices": [["tpu", "TPU v6 lite"]] * count, "summary": f"{count} x TPU v6 lite"}
        case "hub_weights":
            commit = spec["hints"].get("commit") or COMMIT
            folder = task.layout.models / weights_folder(params["repo"], commit, params["format"])
            return {**_weights(folder), "commit": commit, "summary": f"{params['repo']}@{commit[:8]}"}
        case "bucket_weights" | "sent_weights":
            return _weights(task.layout.models / task.name)
        case "local_weights":
            return _weights(params["path"])
        case "compile_cache":
            return {"url": params["bucket"]}
        case "script":
            (task.folder / "work").mkdir(exist_ok=True)
            (task.folder / "work" / JOB_OUTPUT).write_text(task.name)
            return {"host": 0, "exit": 0}
        case "save_cache":
            return {"summary": "0 files"}
    return {}


def _weights(path):
    return {"path": str(path), "config": None, "beside_config": {}, "weight_bytes": 0}
