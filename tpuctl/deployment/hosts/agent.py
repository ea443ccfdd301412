"""The agent on one host, with a method for each of its operations. Each is safe to repeat."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, cast

from tpuctl.agent import messages
from tpuctl.agent.protocol import Failure, Json, ServerSpec, StepSpec, TaskState, fingerprint
from tpuctl.ssh.agent_client import Answer

_SECONDS = 120
_STOP_SECONDS = 300  # for operations that first stop what they replace
_GATEWAY_SECONDS = 660  # its first start installs a library


class Transport(Protocol):
    def call(self, operation: str, request: Json, timeout: float) -> Json: ...

    def call_if_connected(self, operation: str, request: Json, timeout: float) -> None: ...

    def stream(self, operation: str, request: Json) -> Answer: ...


class Agent:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def _call(self, operation: str, timeout: float = _SECONDS, /, **request: object) -> Any:
        return self._transport.call(operation, request, timeout)

    # Observing

    def status(self, timeout: float = _SECONDS) -> messages.StatusReport:
        return cast(messages.StatusReport, self._call("status", timeout))

    def logs(self, group: str, name: str, tail: int | None, follow: bool) -> Answer:
        return self._transport.stream("logs", {"group": group, "name": name, "tail": tail, "follow": follow})

    def log_tail(self, group: str, name: str, tail: int) -> str:
        return str(self._call("log_tail", group=group, name=name, tail=tail)["text"])

    def gauges(self, names: Sequence[str], hbm: bool = False, server: str | None = None) -> messages.Gauges:
        """Read these metrics of one server or of all, and with `hbm` the chips' memory."""
        return cast(messages.Gauges, self._call("gauges", 30, names=list(names), hbm=hbm, server=server))

    def holders(self) -> list[str]:
        """Describe the processes that hold the chips."""
        return list(self._call("holders")["holders"])

    def facts(self, topic: str, timeout: float = _SECONDS, **details: str | Sequence[str]) -> Json:
        return dict(self._call("facts", timeout, topic=topic, **details))

    def frozen(self) -> str | None:
        """Return the installed packages as a requirements file, if an install has listed them."""
        return cast(str | None, self._call("frozen")["text"])

    # Limits

    def claim(self, startup_script: str, resource: str) -> messages.WatchdogReport:
        """Tell the watchdog that tpuctl has reached the VM, and start it if it does not run."""
        reply = self._call("claim", startup_script=startup_script, resource=resource)
        return cast(messages.WatchdogReport, reply)

    def touch(self) -> None:
        """Restart the idle clock."""
        self._call("touch")

    def heartbeat(self, lasts: int) -> None:
        """Have the TPU end itself unless this is called again within those seconds."""
        self._call("touch", lasts=lasts)

    # Set-up

    def uploads(self, steps: list[StepSpec]) -> str | None:
        """Return the folder to send the recipe's files to, or None if the VM has them."""
        return cast(str | None, self._call("uploads", steps=steps)["folder"])

    def due_steps(self, steps: list[StepSpec]) -> list[str]:
        """Return the names of those that `apply` would start."""
        return list(self._call("due_steps", steps=steps)["names"])

    def apply(self, request: messages.ApplyRequest) -> list[str]:
        """Start the steps that are missing, and return their names."""
        return list(self._call("apply", _STOP_SECONDS, **request)["started"])

    def forget_step(self, name: str) -> None:
        self._call("forget_step", name=name)

    def remember(self, applied: Json, merge: bool = False) -> None:
        """Store the fields of the record that another machine needs. With `merge`, the others stay."""
        self._call("remember", recipe=applied, merge=merge)

    def news(self, mark: str | None = None, timeout: float = _SECONDS) -> messages.News:
        """Return the applied recipe and the crashes, or only their mark if that is still `mark`."""
        return cast(messages.News, self._call("news", timeout, mark=mark))

    def take_turn(self, seen: Json | None) -> str | None:
        """Return the token without which no other command goes on. Raise if the recipe is not `seen`."""
        return cast(str | None, self._call("take_turn", seen=fingerprint(seen))["turn"])

    def applied(self) -> Json | None:
        """Return what `apply` or `remember` last stored of the record."""
        return cast(Json | None, self._call("applied")["applied"])

    def leave(self) -> None:
        """End and remove all that the deployment put on a VM that stays."""
        self._call("leave", 600)

    # Servers

    def serve(self, servers: list[ServerSpec], keep: list[str], restart: bool = False) -> list[str]:
        """Run these servers, leave those in `keep` alone and remove the rest. Return those it started."""
        return list(
            self._call("serve", _STOP_SECONDS, servers=servers, restart=restart, keep=keep)["started"]
        )

    def due_servers(self, servers: list[ServerSpec], restart: bool) -> list[str]:
        """Return the healthy servers that `serve` would stop to run these alone."""
        return list(self._call("due_servers", servers=servers, restart=restart)["names"])

    def adopt(self, spec: ServerSpec) -> None:
        """Count a running server as started from `spec`, after it has loaded or unloaded a model."""
        self._call("adopt", spec=spec)

    def request(self, server: str, path: str, body: Json | None, timeout: float) -> messages.HttpReply:
        """Send a server a POST, or with no body a GET."""
        reply = self._call("request", timeout + 30, server=server, path=path, body=body, timeout=timeout)
        return cast(messages.HttpReply, reply)

    def answered(self, server: str) -> None:
        """Record that a server has worked, so that it is restarted if it crashes."""
        self._call("answered", server=server)

    def reject_server(self, server: str, failure: Failure) -> None:
        """Stop a server and record it as failed."""
        self._call("reject_server", _STOP_SECONDS, server=server, failure=failure)

    def stop(self) -> None:
        """Stop the servers and Ray."""
        self._call("stop")

    def cluster(self, spec: messages.ClusterSpec, start: bool) -> bool:
        """Return whether Ray already ran from `spec`. With `start`, start it if not."""
        return bool(self._call("cluster", spec=spec, start=start)["current"])

    def cluster_token(self) -> str:
        return str(self._call("cluster_token")["token"])

    def gateway(self, request: messages.GatewayRequest) -> messages.GatewayReply:
        return cast(messages.GatewayReply, self._call("gateway", _GATEWAY_SECONDS, **request))

    def exposure(self) -> messages.ExposureChange:
        """Return the last change of exposure, without its key. It is empty on a new VM."""
        return cast(messages.ExposureChange, self._call("exposure"))

    # A service's controller

    def service(self, verb: str, details: Json, timeout: float) -> Json:
        """Pass a request to the tpuctl on the controller. The reply is empty if none is installed."""
        return dict(self._call("service", timeout, verb=verb, details=details))

    def service_logs(self, details: Json) -> Answer:
        return self._transport.stream("service_logs", {"details": details})

    # Jobs

    def missing_blobs(self, digests: list[str]) -> list[str]:
        return list(self._call("missing_blobs", digests=digests)["digests"])

    def put_blobs(self, pieces: list[messages.BlobPiece], sender: str) -> None:
        self._call("put_blobs", 600, pieces=pieces, sender=sender)

    def missing_inputs(self, name: str, inputs: messages.Tree, checkpoint: messages.Tree) -> dict[str, int]:
        """Keep these files for a job. Return how many bytes the VM has of each that it lacks, by key."""
        trees = {"inputs": inputs, "checkpoint": checkpoint}
        return dict(self._call("missing_inputs", 600, name=name, trees=trees)["offsets"])

    def put_inputs(self, pieces: list[messages.InputPiece]) -> None:
        self._call("put_inputs", 600, pieces=pieces)

    def hold_checkpoint(self, name: str, known: str | None) -> messages.CheckpointCopy:
        """Return the latest whole state, which the VM keeps until this is called again."""
        return cast(messages.CheckpointCopy, self._call("hold_checkpoint", name=name, known=known))

    def read_checkpoint(self, name: str, pieces: list[tuple[str, int, int]]) -> list[str]:
        """Return pieces of that state in base64. Each is asked for by a digest, an offset and a length."""
        return list(self._call("read_checkpoint", 600, name=name, pieces=pieces)["pieces"])

    def start_script(
        self, name: str, spec: messages.ScriptSpec, secrets: Mapping[str, str], owns_tpu: bool
    ) -> None:
        self._call("start_job", name=name, spec=spec, secrets=secrets, owns_tpu=owns_tpu)

    def end_job(self, name: str, owns_tpu: bool) -> messages.JobEnd:
        """Count a job as collected. If the reply ends the TPU, no further job can start."""
        return cast(messages.JobEnd, self._call("end_job", name=name, owns_tpu=owns_tpu))

    def start_job(self, name: str, spec: messages.JobSpec, files: Mapping[str, str]) -> None:
        """Write `files` into a new job's folder, and start it."""
        self._call("start_job", name=name, spec=spec, files=files)

    def job(self, name: str) -> TaskState:
        return cast(TaskState, self._call("job", name=name))

    def job_output(self, name: str, offsets: list[int]) -> messages.JobOutput:
        """Return a script's output beyond `offsets`."""
        return cast(messages.JobOutput, self._call("job_output", 60, name=name, offsets=offsets, wait=0))

    def await_job_output(self, name: str, offsets: list[int], wait: float) -> None:
        """Wait up to `wait` seconds for a script to write beyond `offsets`, or to end."""
        self._call("job_output", 60, name=name, offsets=offsets, wait=wait, only_wait=True)

    def job_files(self, name: str, sources: list[str]) -> messages.JobFiles:
        """Return where a script ran, and which of the files under `sources` it did not write."""
        return cast(messages.JobFiles, self._call("job_files", 600, name=name, sources=sources))

    def job_file(self, name: str, file: str) -> str:
        return str(self._call("job_file", name=name, file=file)["text"])

    def stop_job(self, name: str) -> None:
        self._call("stop_job", name=name)

    def remove_job(self, name: str) -> None:
        self._call("remove_job", name=name)

    def remove_job_if_connected(self, name: str) -> None:
        self._transport.call_if_connected("remove_job", {"name": name}, 60)
