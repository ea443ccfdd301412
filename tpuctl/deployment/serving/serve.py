"""Starting the servers, and waiting until each has really answered."""

import copy
import json

from tpuctl.agent.messages import StatusReport
from tpuctl.agent.protocol import AgentError, ServerSpec, TaskState
from tpuctl.deployment.core.deployment import Deployment
from tpuctl.deployment.hosts import explain, failure_setting
from tpuctl.deployment.hosts.logs import LogSource
from tpuctl.deployment.hosts.vm import Hosts, Vm
from tpuctl.deployment.serving import applied, cluster, drain, gateway, identity
from tpuctl.engines.base import NO_SUCH_ROUTE
from tpuctl.engines.registry import engine_of
from tpuctl.errors import ServerError, TpuctlError
from tpuctl.events import Step
from tpuctl.plan import host_plan
from tpuctl.plan.host_plan import Results
from tpuctl.plan.resolved import Resolved
from tpuctl.recipe.serve import Server
from tpuctl.state import transitions
from tpuctl.state.record import Record, ServerRecord

_HUNG_SECONDS = 60  # without health, for a server that once had it
_RESTARTS = 2
_CLUSTER_SECONDS = 15
_FIX_HINT = "`tpuctl restart <id> --set KEY=VALUE` tries a change."


class Serving:
    def __init__(self, deployment: Deployment, resolved: Resolved, hosts: Hosts, deadline: float) -> None:
        self._deployment = deployment
        self._clock = deployment.clock
        self._resolved = resolved
        self._head = hosts.head
        self._cluster = (
            cluster.Cluster(deployment, resolved.plan, hosts) if cluster.is_wanted(resolved.plan) else None
        )
        self._deadline = deadline
        self._specs: list[ServerSpec] = []
        self._kept: list[str] = []

    def converge(self, root: str, results: Results, restart: bool) -> None:
        """Start the servers that differ from the plan, or with `restart` all, and wait for each to answer."""
        servers = self._resolved.recipe.serve
        self._resolved.working = self._working_servers()
        self._specs = host_plan.server_specs(self._resolved, root, results)
        self._drain(restart)
        records = records_of(servers, self._deployment.record)
        self._deployment.apply(
            transitions.set_servers, records, self._resolved.pins.used, self._resolved.facts
        )
        if self._cluster:
            self._cluster.converge(self._specs[0], self._deadline)
            self._specs[0]["env"] |= self._cluster.environment(0)
        started = self._start(self._specs, restart)
        if started:
            self._deployment.note_state("starting")
        gateway.converge(self._deployment, self._head, servers, keep=not started)
        for server, recorded in zip(servers, self._deployment.record.servers, strict=True):
            self._deployment.apply(
                transitions.note_answered, recorded.name, self.await_ready(server, recorded)
            )

    def _drain(self, restart: bool) -> None:
        """Let the servers that are about to be stopped finish their requests."""
        plan = self._resolved.plan
        before = plan.before
        if not (before and drain.is_wanted(self._deployment, plan)):
            return
        specs = copy.deepcopy(self._specs)
        if self._cluster and specs:
            specs[0]["env"] |= self._cluster.environment(0)
        due = self._head.agent.due_servers(specs, restart)
        running = before.effective.serve
        if leaving := [server for server in running if host_plan.task_name(server) in due]:
            drain.drain(self._deployment, self._head, running, leaving, plan.drain_seconds)

    def _working_servers(self) -> set[str]:
        """Return the served names of the servers that answer now, or have answered and still run."""
        recorded = self._deployment.record.servers
        states = self._head.agent.status()["servers"] if recorded else {}
        return {
            server.name
            for server in recorded
            if (state := states.get(server.task))
            and state["status"] == "running"
            and (state["healthy"] or state["run"] == server.verified_run)
        }

    def start_beside(self, specs: list[ServerSpec], running: list[str]) -> None:
        """Start these servers. Those that are `running` are not touched, and any other is removed."""
        self._specs = specs
        self._kept = running
        self._start(specs, restart=False)

    def await_ready(self, server: Server, recorded: ServerRecord) -> str:
        """Wait until the server has given a real answer, and return the id of that run of its process."""

        named = f" {server.served_name}" if len(self._resolved.recipe.serve) > 1 else ""
        try:
            with self._deployment.step("server", "Server") as line:
                run = self._await_its_model(server, recorded, line)
                line.outcome = server.served_name
                line.changed = run != recorded.verified_run
            if line.changed:
                with self._deployment.step("first-completion", "First completion") as line:
                    # With --enforce-eager, the first request is the one that compiles.
                    seconds = max(self._deadline - self._clock.monotonic(), 60)
                    line.outcome = ask_first_completion(self._head, server, recorded.task, seconds) + named
        except ServerError as error:
            if self._cluster:
                self._cluster.require_whole()  # a lost host is the better explanation
            source = LogSource("servers", recorded.task)
            setting = failure_setting.of_server(self._deployment.record, self._resolved, server)
            found = explain.explained(error, self._deployment.record, self._head, source, setting)
            if error.cause == identity.WRONG_MODEL:  # or clients would get its answers under the model's name
                failure = AgentError(error.message, error.hint, "server", error.cause).to_json()
                self._head.agent.reject_server(recorded.task, failure)
            found.message = f"{named}: {found.message}".lstrip() if named else found.message
            raise found from None
        return run

    def _start(self, specs: list[ServerSpec], restart: bool) -> list[str]:
        keep = [*self._kept, *(spec["name"] for spec in self._specs)]
        return self._head.agent.serve(specs, keep, restart)

    def _await_its_model(self, server: Server, recorded: ServerRecord, line: Step) -> str:
        """Return the run that is healthy and has the right weights."""
        run, report = self._await_health(server, recorded, line)
        try:
            _require_its_model(self._deployment, self._head, server, recorded, report)
        except ServerError as error:
            if error.cause != identity.WRONG_MODEL or not self._retry_with_the_model_flag(server, recorded):
                raise
            self._deployment.context.warn(f"{error.message} Starting it again, with --model before the path.")
            return self._await_its_model(server, recorded, line)
        return run

    def _retry_with_the_model_flag(self, server: Server, recorded: ServerRecord) -> bool:
        """Start a launcher again with `--model`, and return whether that was possible.

        A script around vLLM's api_server drops a bare path, and nothing shows that beforehand.
        """
        spec = next((spec for spec in self._specs if spec["name"] == recorded.task), None)
        if not (spec and server.launcher and server.kind.is_vllm) or "--model" in spec["argv"]:
            return False
        spec["argv"].insert(len(server.launcher), "--model")
        key, inputs = host_plan.model_flag_pin(server)
        self._resolved.pins.replace(key, inputs, True)
        self._deployment.apply(transitions.note_resolved, self._resolved.pins.used, {})
        self._start([spec], restart=False)
        return True

    def _await_health(self, server: Server, recorded: ServerRecord, line: Step) -> tuple[str, StatusReport]:
        """Return the healthy run, and the VM's report that says so."""
        restarts = 0
        looked = 0.0
        for waited in self._clock.polls(self._deadline - self._clock.monotonic(), slowest=0.25):
            self._deployment.require_wanted()
            report = self._head.agent.status()
            state = report["servers"][recorded.task]
            if state["healthy"]:
                return state["run"], report
            if state["status"] == "failed":
                raise ServerError(state["error"]["message"], state["error"]["hint"] or _FIX_HINT)
            if self._cluster and waited - looked > _CLUSTER_SECONDS:  # vLLM may wait for a lost host for good
                looked = waited
                self._cluster.require_whole()
            has_answered = state["run"] == recorded.verified_run
            hung = has_answered and not state.get("recovering") and waited > _HUNG_SECONDS
            if hung or state["status"] != "running":  # a reboot ends it without a word
                restarts += 1
                if restarts > _RESTARTS:
                    raise ServerError("The server keeps being killed on the VM.")
                self._start([spec for spec in self._specs if spec["name"] == recorded.task], restart=hung)
            line.progress(state.get("detail", "starting"), _stage(server, state))
        raise explain.not_ready(state, self._resolved.recipe.limits.ready, server)


def _stage(server: Server, state: TaskState) -> str:
    """Return the phase that a starting server has reached."""
    if state.get("detail") in dict(engine_of(server).phases):
        return state["detail"]
    return "restarting" if state.get("recovering") else "starting"


def needs_confirming(record: Record, report: StatusReport) -> bool:
    """Whether all servers are healthy, and `confirm_ready` would have to ask one of them something."""
    states = [report["servers"].get(server.task, {}) for server in record.servers]
    if not states or not all(state.get("healthy") for state in states):
        return False
    is_new = any(state["run"] != one.verified_run for one, state in zip(record.servers, states, strict=True))
    return is_new or any(server.launcher and server.kind.is_vllm for server in record.effective.serve)


def confirm_ready(deployment: Deployment, head: Vm, report: StatusReport) -> None:
    """Count servers that became healthy with no command watching as ready, once each has really answered."""
    record = deployment.record
    states = [report["servers"].get(server.task, {}) for server in record.servers]
    if not states or not all(state.get("healthy") for state in states):
        return
    for server, recorded, state in zip(record.effective.serve, record.servers, states, strict=False):
        is_new = state["run"] != recorded.verified_run
        if server.model and not _weights_path(server, report):  # it still has those of an earlier recipe
            if is_new:
                return
            continue
        _require_its_model(deployment, head, server, recorded, report)
        if is_new:
            ask_first_completion(head, server, recorded.task, 60)
            deployment.apply(transitions.note_answered, recorded.name, state["run"])
    deployment.note_state("ready")


def _require_its_model(
    deployment: Deployment, head: Vm, server: Server, recorded: ServerRecord, report: StatusReport
) -> None:
    is_new = report["servers"][recorded.task]["run"] != recorded.verified_run
    # Only a launcher can lose the model, and 0.1.0 did not look.
    if is_new or (server.launcher and server.kind.is_vllm):
        path = _weights_path(server, report)
        identity.require_its_model(head, server, recorded.task, path, deployment.context.warn, not is_new)


def _weights_path(server: Server, report: StatusReport) -> str:
    """Return where the VM has the server's model, or an empty text while it has not."""
    return report["steps"].get(host_plan.weights_step(server), {}).get("result", {}).get("path", "")


def records_of(servers: list[Server], before: Record) -> list[ServerRecord]:
    verified = {server.name: server.verified_run for server in before.servers}
    return [
        ServerRecord(
            task=host_plan.task_name(server),
            name=server.served_name,
            port=server.port,
            verified_run=verified.get(server.served_name),
        )
        for server in servers
    ]


def ask_first_completion(head: Vm, server: Server, task: str, seconds: float) -> str:
    if not (proofs := engine_of(server).proofs(server)):
        head.agent.answered(task)
        return "not asked for: its health check is all that is known"
    for proof in proofs:
        answer = head.agent.request(task, proof.path, proof.body, seconds)
        if answer["status"] not in NO_SUCH_ROUTE:
            break
    if answer["status"] != 200:
        raise ServerError(
            f"The server answered a first request with {answer['status']}: {answer['text'][:500]}"
        )
    return _first_words(answer["text"], proof.answer_key)


def _first_words(text: str, key: str) -> str:
    try:
        first = json.loads(text)[key][0]
        return json.dumps(first["text"], ensure_ascii=False) if "text" in first else "answered"
    except (ValueError, LookupError, TypeError):
        raise ServerError(f"The server's first answer has no `{key}`: {text[:500]}") from None


def stop_servers(deployment: Deployment) -> None:
    deployment.require_one_tpu("`stop`", "`tpuctl scale <id> 0` deletes its replicas, and keeps its URL.")
    if not deployment.record.model_names:
        raise TpuctlError(f"{deployment.record.name} is a bare TPU and has no server to stop.")
    with deployment.exclusive(), Hosts(deployment) as hosts, deployment.step("stop", "Stop the server"):
        applied.take_turn(deployment, hosts.head)  # or another machine's `up` would start them again
        hosts.each(lambda vm: vm.agent.stop())
        deployment.note_state("stopped")
