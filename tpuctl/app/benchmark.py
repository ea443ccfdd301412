"""Benchmarking a deployment: on its VM or through its tunnel, for each combination of swept flags."""

import contextlib
import functools
import json
import shlex
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tpuctl.agent.messages import BesideServerSpec, StatusReport
from tpuctl.agent.protocol import Json
from tpuctl.app import planner
from tpuctl.app.app import App
from tpuctl.bench import client, costs, vllm_bench, workload
from tpuctl.bench.figures import Measured
from tpuctl.bench.measure import Subject, measure
from tpuctl.bench.result import Result, Variant
from tpuctl.bench.workload import Point
from tpuctl.client.endpoint import ANSWER_SECONDS, Http
from tpuctl.client.request_form import Chat, Prompt, RequestForm
from tpuctl.deployment import converge, export
from tpuctl.deployment.core import timeline
from tpuctl.deployment.core.deployment import Deployment
from tpuctl.deployment.hosts import jobs, tunnel
from tpuctl.deployment.hosts.vm import Hosts, Vm
from tpuctl.deployment.serving import applied, clients
from tpuctl.deployment.status import status
from tpuctl.deployment.summary import price_per_hour
from tpuctl.engines.registry import engine_of
from tpuctl.errors import InstallError, ServerError, TpuctlError, UsageError
from tpuctl.plan import host_plan
from tpuctl.plan.plan import Plan
from tpuctl.recipe.bench import Bench
from tpuctl.recipe.loader import Overrides, reload
from tpuctl.recipe.models import Recipe
from tpuctl.recipe.serve import Server
from tpuctl.state import transitions
from tpuctl.version import __version__

_RECONNECT_SECONDS = 120


def require_measurable(server: Server, on_the_vm: bool) -> None:
    if not engine_of(server).streams:
        raise UsageError(f"{server.engine} does not stream, so it has no time to first token to measure.")
    if on_the_vm and not server.kind.is_vllm:
        raise UsageError(
            "On the VM, the benchmark is vLLM's own, and this server is not.",
            "Use --from client.",
        )


class Benchmark:
    def __init__(
        self,
        app: App,
        deployment: Deployment,
        settings: Bench,
        own: list[Prompt],
        result: Result,
        model: str | None = None,
    ) -> None:
        self._app = app
        self._deployment = deployment
        self._settings = settings
        self._own = own
        self._result = result
        self._model = model

    def run(self, skip_checks: bool) -> None:
        """Fill in the result. The server ends with the flags that it had."""
        deployment = self._deployment
        result = self._result
        tunnel.require_server(deployment)
        deployment.require_wanted()
        if result.source == "vm" and any(isinstance(prompt, Chat) for prompt in self._own):
            result.source = "client"
            result.note("`vllm bench serve` cannot send chats, so they went through the tunnel.")
        require_measurable(clients.entry_of(deployment, self._model), result.source == "vm")
        if result.source == "vm" or self._settings.sweep:
            what = "a sweep" if self._settings.sweep else "--from vm"
            deployment.require_one_tpu(what, "Leave that out, or measure the recipe with --set service=")
        if len(deployment.record.servers) > 1:
            result.notes.append("Other models share the TPU, and its whole price is counted.")
        if result.costs.per_hour is None and not deployment.platform.is_free:
            result.costs.per_hour = price_per_hour(deployment)
        result.startup = list(deployment.record.startup)
        try:
            if self._settings.sweep:
                with deployment.exclusive():
                    applied.pull_to_change(deployment)
                    self._sweep(skip_checks)
            else:
                result.variants.append(Variant())
                (self._measure_service if deployment.record.service else self._measure)(result.variants[0])
        finally:
            restarts = sum(variant.startup_seconds or 0 for variant in result.variants)
            result.costs.startup_seconds = (timeline.billed_seconds(result.startup) or 0) + restarts
            booted = deployment.record.booted_at
            costs.settle(result, (deployment.clock.now() - booted).total_seconds() if booted else None)

    def _sweep(self, skip_checks: bool) -> None:
        deployment = self._deployment
        original = deployment.record.requested_json
        index = deployment.record.effective.serve.index(clients.entry_of(deployment, self._model))
        recipes = []
        for flags in workload.variants(self._settings):
            sets = [f"serve.{index}.args.{flag}={value}" for flag, value in flags.items()]
            recipes.append((flags, reload(original, Overrides(sets))))
        for _, recipe in recipes:  # all are checked before the first restart
            self._plan(recipe, skip_checks)
        try:
            for flags, recipe in recipes:
                variant = Variant(serve_args=flags)
                self._result.variants.append(variant)
                self._try(variant, recipe)
        except KeyboardInterrupt:
            deployment.context.warn(
                f"The server keeps the sweep's flags. To restore its own: {self._restoring(original, index)}"
            )
            raise
        except TpuctlError:
            with contextlib.suppress(TpuctlError):
                self._serve(reload(original))
            raise
        self._serve(reload(original))

    def _restoring(self, original: dict[str, Any], index: int) -> str:
        """Return the command that gives each swept flag its earlier value, or removes it."""
        args = original["serve"][index]["args"]
        sets = [
            f"--set=serve.{index}.args.{flag}={json.dumps(args[flag]) if flag in args else ''}"
            for flag in self._settings.sweep
        ]
        return shlex.join(["tpuctl", "restart", self._deployment.record.id, *sets])

    def _try(self, variant: Variant, recipe: Recipe) -> None:
        """Measure one set of flags. That they do not work is a result too, and does not end the sweep."""
        try:
            variant.startup_seconds = self._serve(recipe)
            self._measure(variant)
        except (ServerError, UsageError) as error:
            variant.error = error.message
            self._deployment.context.warn(f"{variant.title}: {error.message}")

    def _serve(self, recipe: Recipe) -> float | None:
        """Restart the server with this recipe unless it runs so, and return how long that took."""
        record = self._deployment.record
        if record.requested.serve == recipe.serve and record.state == "ready":
            return None
        plan = self._plan(recipe, skip_checks=True)
        self._deployment.apply(transitions.set_made_for_a_job, False)
        return timeline.billed_seconds(converge.restart(self._deployment, plan))

    def _plan(self, recipe: Recipe, skip_checks: bool) -> Plan:
        situation = planner.Situation.of_running(self._deployment.record, skip_checks)
        return planner.plan(self._app, recipe, replace(situation, keeps_folders=True)).plan

    def _measure(self, variant: Variant) -> None:
        deployment = self._deployment
        result = self._result
        with deployment.exclusive(), Hosts(deployment, _RECONNECT_SECONDS) as hosts:
            report = hosts.head.agent.status()
            server = clients.entry_of(deployment, self._model)
            task = host_plan.task_name(server)
            if not report["servers"].get(task, {}).get("healthy"):
                raise ServerError(
                    f"The server of {deployment.record.name} is not answering.",
                    "Look with: tpuctl status <id>",
                )
            variant.command = report["commands"][task]
            result.provenance = result.provenance or _provenance(deployment, server, report)
            if result.source == "vm":
                weights = report["steps"][host_plan.weights_step(server)]["result"]["path"]
                send = functools.partial(self._send_on_the_vm, hosts.head, report["root"], weights)
                subject = Subject(
                    functools.partial(_ask_on_the_vm, hosts.head, task), send, server.served_name
                )
            else:
                http = Http(tunnel.ensure(deployment).url, clients.api_key(deployment))
                subject = Subject(http.ask, functools.partial(client.run, http), server.served_name)
            try:
                measure(subject, self._settings, self._own, result, variant, deployment.context.emit)
            except ServerError:
                deployment.require_tpu()  # a preemption is the better explanation
                raise

    def _measure_service(self, variant: Variant) -> None:
        deployment = self._deployment
        result = self._result
        server = clients.entry_of(deployment, self._model)
        replicas = [one for one in status(deployment).replicas or [] if one["state"] == "ready"]
        result.notes.append(
            f"A service, with {len(replicas)} replicas ready at the start, and their price then."
        )
        result.provenance = {**_of_the_record(deployment, server), "replicas": replicas}
        http = Http(tunnel.ensure(deployment).url, clients.api_key(deployment))
        subject = Subject(http.ask, functools.partial(client.run, http), server.served_name)
        measure(subject, self._settings, self._own, result, variant, deployment.context.emit)

    def _send_on_the_vm(
        self, head: Vm, root: str, weights: str, _: RequestForm, point: Point, progress: Callable[[str], None]
    ) -> Measured:
        server = clients.entry_of(self._deployment, self._model)
        with jobs.temporary(self._deployment, head, "bench") as job:
            argv = vllm_bench.command(server, weights, point, f"{root}/jobs/{job.name}")
            self._result.provenance.setdefault("bench_commands", []).append(shlex.join(argv))
            spec: BesideServerSpec = {
                "kind": "beside_server",
                "server": host_plan.task_name(server),
                "argv": argv,
                "what": "`vllm bench serve`",
                "progress": rf"\b\d+/{point.requests}\b",
            }
            try:
                files = vllm_bench.files(point)
                job.run(spec, lambda detail: progress(detail or "starting vllm bench serve"), files)
            except InstallError as error:
                raise ServerError(
                    error.message, "Check bench.args, or try --from client.", log=error.log
                ) from None
            return vllm_bench.read_result(job.read(vllm_bench.RESULT_FILE))


def _ask_on_the_vm(head: Vm, task: str, path: str, body: Json | None) -> tuple[int, str]:
    answer = head.agent.request(task, path, body, ANSWER_SECONDS)
    return answer["status"], answer["text"]


def _of_the_record(deployment: Deployment, server: Server) -> dict[str, Any]:
    record = deployment.record
    return {
        "tpuctl": __version__,
        "deployment": f"{record.name} ({record.id})",
        "accelerator": f"none: the sandbox's stand-in for {record.accelerator}"
        if record.sandbox
        else record.accelerator,
        "runtime_version": record.effective.tpu.runtime_version,
        "model": server.model,
        "env": record.effective.env,
    }


def _provenance(deployment: Deployment, server: Server, report: StatusReport) -> dict[str, Any]:
    record = deployment.record
    results = {name: state.get("result", {}) for name, state in report["steps"].items()}
    return {
        **_of_the_record(deployment, server),
        "zone": record.zone,
        "capacity": record.current and record.current.capacity,
        "model_commit": results.get(host_plan.weights_step(server), {}).get("commit"),
        "install": results["install"].get("summary"),
        "image_digest": results["install"].get("digest"),
        "versions": results.get("devices", {}).get("versions"),
        "packages": export.frozen_packages(deployment),
    }
