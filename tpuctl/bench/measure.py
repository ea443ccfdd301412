"""Making all of a benchmark's runs against one running server, each after its warm-up."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tpuctl.bench import max_rate, prompt_file, server_facts, workload
from tpuctl.bench.figures import Measured, errors_of, figures_of, missed_targets, misses
from tpuctl.bench.result import SANDBOX_NOTICE, Result, Run, Variant
from tpuctl.bench.workload import Point
from tpuctl.client import request_form
from tpuctl.client.endpoint import Ask
from tpuctl.client.request_form import Prompt, RequestForm
from tpuctl.errors import UsageError
from tpuctl.events import Emit, step
from tpuctl.recipe.bench import Bench

Send = Callable[[RequestForm, Point, Callable[[str], None]], Measured]
_GREEDY_TOKENS = 32
_FEWEST_FOR_A_RATE = 200


@dataclass(frozen=True)
class Subject:
    """The server to measure: how to send it one request, and how to send it a run's load."""

    ask: Ask
    send: Send
    model: str | None


def measure(
    subject: Subject, settings: Bench, own: list[Prompt], result: Result, variant: Variant, emit: Emit
) -> None:
    """Make the runs, adding each to `result` as it ends, so that an interruption loses only the last."""
    form = request_form.detect(subject.ask, subject.model)
    require_room(settings, own, form.context)
    result.provenance.setdefault("model", form.model)
    result.provenance["prompts_sha256"] = prompt_file.digest_of(own) if own else None
    if form.sandbox:  # also when it is reached by --url
        result.sandbox = True
        result.note(SANDBOX_NOTICE)
    result.provenance["server_version"] = server_facts.version(subject.ask)
    _note_limits(form, settings, own, result)
    first = len(result.runs)
    for point in _points(settings, own, lambda: result.runs[first:]):
        _run(subject, form, point, result, variant.serve_args, emit)
        if settings.max_rate:
            variant.max_rate = max_rate.outcome(result.runs[first:])
    if prompts := workload.probes(settings, own):
        with step(emit, "benchmark", "Greedy answers"):
            tokens = _GREEDY_TOKENS  # the same for every workload, so that any two can be compared
            answers = {
                prompt: server_facts.greedy_answer(subject.ask, form, prompt, tokens) for prompt in prompts
            }
            variant.greedy = {str(prompt): answer for prompt, answer in answers.items() if answer is not None}


def _points(settings: Bench, own: list[Prompt], so_far: Callable[[], list[Run]]) -> Iterator[Point]:
    if not settings.max_rate:
        yield from workload.points(settings, own)
    while settings.max_rate and (following := max_rate.next_settings(settings, so_far())):
        yield from workload.points(following, own)


def _run(
    subject: Subject, form: RequestForm, point: Point, result: Result, serve_args: dict[str, str], emit: Emit
) -> None:
    settings = point.settings
    run = Run(
        serve_args=serve_args,
        input_tokens=point.input_tokens,
        output_tokens=settings.output_tokens,
        rate="inf" if isinstance(point.rate, str) else point.rate,
        concurrency=settings.concurrency,
        figures={},
    )
    with step(emit, "benchmark", "Benchmark") as line:
        line.progress(f"{run.title}: warming up")
        run.warmup_seconds = _warm_up(subject.ask, form, point)
        before = server_facts.prefix_cache_counts(subject.ask)
        measured = subject.send(form, point, _titled(line.progress, run.title))
        run.figures = figures_of(measured, settings.targets, [*settings.at_least, *settings.at_most])
        run.errors = errors_of(measured)
        run.missed = misses(run.figures, settings)
        run.missed_targets = missed_targets(measured, run.figures, settings.targets, point.rate)
        run.reported = measured.reported
        result.runs.append(run)
        after = server_facts.prefix_cache_counts(subject.ask)
        if before and after and after[1] > before[1]:
            run.prefix_cache_hit_rate = (after[0] - before[0]) / (after[1] - before[1])
        for note in measured.notes:
            result.note(note)
        line.outcome = f"{run.title}: {run.figures['completed']} completed, {run.figures['failed']} failed"
        line.failed = not run.figures["completed"]


def require_room(settings: Bench, own: list[Prompt], context: int | None) -> None:
    """Refuse random prompts that, with their answers, do not fit the server's context."""
    needed = max(settings.input_tokens) + settings.output_tokens
    if context and not own and needed > context:
        raise UsageError(
            f"The benchmark's requests need {needed} tokens, and the server's context is {context}.",
            "Lower --input-tokens or --output-tokens, or raise serve.args.max-model-len.",
        )


def _titled(progress: Callable[[str], None], title: str) -> Callable[[str], None]:
    return lambda detail: progress(f"{title}: {detail}")


def _warm_up(ask: Ask, form: RequestForm, point: Point) -> float:
    start = time.monotonic()
    for prompt in point.warmup_prompts():
        ask(form.path(prompt), form.body(prompt, point.settings.output_tokens, ignore_eos=not point.own))
    return time.monotonic() - start


def _note_limits(form: RequestForm, settings: Bench, own: list[Prompt], result: Result) -> None:
    if settings.max_rate and (settings.requests or math.inf) < _FEWEST_FOR_A_RATE:
        result.note(
            "Runs of so few requests can hide a growing queue. Without --requests, each lasts a minute."
        )
    if form.chat:
        result.note("The server has only chat completions, so its template adds to each prompt.")
    if not (form.fixed_length or own):
        result.note("The server refuses ignore_eos, so answers may be shorter than asked.")
    if settings.reuse_cache:
        result.note("The prefix cache of earlier runs was left in use.")
    elif own and (not form.salted or (settings.requests or 0) > len(own)):
        result.note("Prompts that the prefix cache could have known begin with a short random tag.")
