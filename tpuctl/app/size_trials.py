"""`size --measure`: the search's TPUs as real deployments, and the files that it leaves."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from tpuctl.agent.protocol import fingerprint
from tpuctl.app import bench_results, size, teardown, up
from tpuctl.app.app import App
from tpuctl.app.benchmark import Benchmark
from tpuctl.app.size import Question, Sized
from tpuctl.bench import prompt_file, saved
from tpuctl.bench.result import Result
from tpuctl.cloud.provider import ZoneBarredError
from tpuctl.deployment import export
from tpuctl.deployment.core.deployment import Deployment
from tpuctl.errors import (
    BusyError,
    CapacityError,
    InterruptError,
    PreemptedError,
    RecipeError,
    TeardownError,
    TpuctlError,
)
from tpuctl.recipe.bench import Bench
from tpuctl.recipe.loader import Overrides, reload
from tpuctl.sizing import answer as answers
from tpuctl.sizing import journal as journals
from tpuctl.sizing import report
from tpuctl.sizing.answer import Answer
from tpuctl.sizing.candidates import Candidate
from tpuctl.sizing.journal import Journal, Lease
from tpuctl.sizing.search import ENDING_SECONDS, Search

_UNUSED_SECONDS = 900  # after which the TPU of a search that was killed ends itself
_QUEUE_SECONDS = 1800  # before another type is tried
THROUGH_THE_TUNNEL = (
    "Chats are sent from this machine, so its distance to the TPU counts in each first token. "
    "For the TPU's own figures, run this on a VM in its region."
)
_OPTIONS = up.Options(on_failure="keep", with_tunnel=False, with_guardian=False)


def digest_of(question: Question, is_sandbox: bool) -> str:
    """Return what tells one search from another. What changes no measurement may change."""
    workload = question.workload
    prompts = prompt_file.digest_of(prompt_file.read_prompts(workload.model_copy(update={"requests": 1})))
    asked = [question.rate, workload.model_dump(mode="json"), question.has_output_tokens, prompts]
    base = question.base.to_json()
    served = [base["serve"], base["install"], base["env"], base["tpu"]["runtime_version"]]
    return fingerprint(served, asked, is_sandbox)


class LeasedTpus:
    def __init__(self, app: App, sized: Sized, journal: Journal, run_setup: bool) -> None:
        self._app = app
        self._choices = sized.choices
        self._has_own_queue_limit = sized.has_own_queue_limit
        self._journal = journal
        self._run_setup = run_setup
        self._own = prompt_file.read_prompts(sized.choices.base.bench)
        self._watched: set[str] = set()  # the leases that this process has requested
        self._serving: Deployment | None = None
        self._title = ""

    def serve(self, lease: Lease, candidate: Candidate) -> tuple[Bench, dict[str, Any]]:
        stored = self._choices.recipe(candidate.offer, dict(candidate.flags))
        stored["name"] = lease.name
        stored["tpu"] |= {"capacity": [candidate.offer.capacity], "race": False, "on_preempt": "fail"}
        stored["serve"][0]["revision"] = self._journal.model_commit or stored["serve"][0]["revision"]
        stored["limits"] |= {
            "lifetime": lease.lifetime,
            "idle": _UNUSED_SECONDS,
            "claim": _UNUSED_SECONDS,
            "enforce": "strict",
        }
        if not self._has_own_queue_limit:
            stored["limits"]["queue"] = _QUEUE_SECONDS
        if not self._deployment(lease.name):
            self._watched.add(lease.name)
        with self._noticing_a_loss(lease.name), self._noticing_a_refusal(lease.name):
            self._serving, _ = up.up(
                self._app, reload(stored, Overrides()), _OPTIONS, run_setup=self._run_setup
            )
        self._title = candidate.title
        settings = self._serving.record.effective.bench
        return settings.model_copy(update={"probes": 0, "at_least": {}, "at_most": {}}), export.locked_recipe(
            self._serving
        )

    def measure(self, settings: Bench, so_far: Result | None) -> Result:
        deployment = self._serving
        assert deployment
        result = bench_results.new_result(self._app, self._title, "vm", settings, None)
        result = so_far.model_copy(deep=True) if so_far else result
        result.variants = []
        with self._noticing_a_loss(deployment.record.name):
            Benchmark(self._app, deployment, settings, self._own, result).run(skip_checks=True)
            if result.runs[-1].figures[
                "failed"
            ]:  # which must not be held against the candidate if the TPU has gone
                deployment.require_tpu()
        return result.masked()

    def age(self, lease: Lease) -> float | None:
        deployment = self._deployment(lease.name)
        if not (deployment and _has_tpu(deployment)):
            return None
        return self._billed(lease, deployment)

    def end(self, lease: Lease) -> float:
        if not (deployment := self._deployment(lease.name)):
            # With the record lost, only the limits tell how long it can have lived.
            return 0 if lease.name in self._watched else self._at_worst(lease)
        if deployment.record.state != "deleted":
            teardown.end_lease(deployment, None)
        deployment.reload()
        return self._billed(lease, deployment)

    def _deployment(self, name: str) -> Deployment | None:
        record = self._app.context.store.named(name)
        return self._app.work_on(record) if record else None

    def _at_worst(self, lease: Lease) -> float:
        return lease.lifetime + ENDING_SECONDS

    def _billed(self, lease: Lease, deployment: Deployment) -> float:
        record = deployment.record
        now = deployment.clock.now()
        starts = [time for time in (record.booted_at, *(one.granted_at for one in record.resources)) if time]
        if not starts and (lease.name in self._watched or not any(one.sent_at for one in record.resources)):
            return 0
        ends = [one.end.at for one in record.resources if one.end and one.end.is_by_a_limit]
        seconds = (now - min(starts, default=lease.requested_at)).total_seconds()
        if ends and starts:
            seconds = min(seconds, (max(ends) - min(starts)).total_seconds() + ENDING_SECONDS)
        return max(min(seconds, self._at_worst(lease) if starts else _UNUSED_SECONDS + ENDING_SECONDS), 0)

    @contextlib.contextmanager
    def _noticing_a_refusal(self, name: str) -> Iterator[None]:
        """Hold Google's refusal to create a TPU against its type, and not against the server's flags."""
        try:
            yield
        except TpuctlError as error:
            deployment = self._deployment(name)
            asked = deployment.record.resources if deployment else []
            is_refused = (
                isinstance(error, RecipeError) and asked and not any(one.was_granted for one in asked)
            )
            if is_refused or isinstance(error, ZoneBarredError):
                raise CapacityError(error.message, error.hint) from error
            if "enforce=best-effort" in (error.hint or ""):
                error.hint = (
                    f"{error.hint}\nWith `size`, best-effort has no effect: the budget rests on the limits."
                )
            raise

    @contextlib.contextmanager
    def _noticing_a_loss(self, name: str) -> Iterator[None]:
        """Turn any failure that comes of the TPU's end, by its lifetime too, into a preemption."""
        try:
            yield
        except (CapacityError, InterruptError, PreemptedError, TeardownError):
            raise
        except TpuctlError as error:
            deployment = self._deployment(name)
            if (
                deployment
                and any(one.was_granted for one in deployment.record.resources)
                and not _has_tpu(deployment)
            ):
                raise PreemptedError(f"The TPU of {name} has ended.") from error
            raise


def _has_tpu(deployment: Deployment) -> bool:
    """Whether it has a TPU, or a request that may still get one."""
    if deployment.record.intent == "down":
        return False
    resource = deployment.refresh_until_settled()
    return bool(resource and resource.is_alive)


@contextlib.contextmanager
def opened(folder: Path, digest: str) -> Iterator[Journal]:
    bench_results.require_folder(folder)
    try:
        lock = FileLock(folder / "lock", timeout=0).acquire()
    except Timeout:
        raise BusyError(f"Another `tpuctl size` is working in {folder}.", "Wait for it to end.") from None
    with lock:
        yield journals.load(folder, digest)


def new_search(
    app: App, sized: Sized, journal: Journal, folder: Path, budget: float, starts: int, run_setup: bool
) -> Search:
    journal.model_commit = journal.model_commit or sized.model_commit
    journal.allow_for_starting(sized.choices.base.limits.ready)
    tpus = LeasedTpus(app, sized, journal, run_setup)
    save = functools.partial(journals.save, folder, journal)
    return Search(
        sized.layouts,
        journal,
        tpus,
        budget=budget,
        starts=starts,
        clock=app.context.clock,
        save=save,
        say=app.say,
    )


def conclude(
    app: App, sized: Sized, search: Search, journal: Journal, folder: Path, budget: float
) -> tuple[Answer, dict[str, Any]]:
    """Write the trials, the recipe and the report. Return the answer, and the rest of the JSON."""
    findings = search.findings
    answer = answers.measured(sized.answer, findings)
    if not journal.trials and not sized.answer.winner:
        answer = sized.answer
    answer.ruled_out |= search.unavailable
    cost = "would have cost" if app.sandbox else "cost"
    answer.notes = [f"The trials {cost} about ${journal.spent:,.2f} of the ${budget:,.2f}, at list prices."]
    if any(trial.result and trial.result.source != "vm" for trial in journal.trials):
        answer.notes.append(THROUGH_THE_TUNNEL)
    if sized.choices.base.bench.prompts:
        answer.notes.append("Answers to your prompts ended by themselves, or at the output length above.")
    if untried := search.left_untried():
        answer.notes.append(
            f"It ran out of money, starts or TPUs before {untried.title}, which may do better. "
            "The same command goes on from here, also with a larger --budget or --starts."
        )
    for number, trial in enumerate(journal.trials, start=1):
        if trial.result and not (path := folder / f"trial-{number}.json").exists() and trial.is_over:
            path.write_text(trial.result.model_dump_json(indent=2) + "\n", encoding="utf-8")
            saved.remember(path, trial.result)
    document: dict[str, Any] = {"recipe": None, "text": None, "path": None}
    path = folder / export.LOCKED_FILE
    if (winner := findings.winner) and answer.winner and answer.winner.replicas:
        met = [run.figures for run in winner.trial.runs if run.rate != "inf" and not run.missed_targets]
        under_way = winner.rate * max(figures["mean_e2el_ms"] or 0 for figures in met) / 1000
        recipe = sized.choices.final_recipe(
            winner.candidate, answer.winner.replicas, under_way, winner.trial.locked
        )
        document = {
            "recipe": recipe.to_json(),
            "text": size.recipe_text(recipe, answer, app.sandbox),
            "path": str(path),
        }
        path.write_text(document["text"], encoding="utf-8")
    page = report.page(sized.choices.base.serve[0].model, answer, findings, document["text"], app.sandbox)
    (folder / "report.html").write_text(page, encoding="utf-8")
    return answer, {
        **document,
        "report": str(folder / "report.html"),
        "budget": budget,
        "spent": round(journal.spent, 2),
        "confirmed": bool(winner and winner.is_confirmed),
        "trials": [
            {
                "candidate": one.candidate,
                "rate": one.rate or None,
                "runs": len(one.runs),
                "confirms": one.confirms,
                "error": one.error,
            }
            for one in journal.trials
        ],
    }
