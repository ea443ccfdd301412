"""`size`."""

import itertools
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tpuctl.cli import options, output_file, prompts
from tpuctl.cli.bench import settings_of, target_changes
from tpuctl.cli.estimate import InputTokens, OutputTokens, Results, positive
from tpuctl.cli.session import Session, with_session
from tpuctl.clock import span
from tpuctl.display.text import paragraphs, table
from tpuctl.errors import UsageError, as_error

if TYPE_CHECKING:
    from tpuctl.app.size import Question, Sized
    from tpuctl.sizing.answer import Answer
    from tpuctl.sizing.journal import Journal

_SHOWN = 8


@with_session
def size(
    session: Session,
    subject: Annotated[
        str, typer.Argument(metavar="MODEL|RECIPE", help="A Hub id, or a recipe to start from.")
    ],
    rate: Annotated[float, typer.Option(callback=positive, help="Requests a second, at the peak.")],
    input_tokens: InputTokens = None,
    output_tokens: OutputTokens = None,
    prompts_file: Annotated[
        str | None,
        typer.Option("--prompts", metavar="FILE", help="Take the lengths from your own prompts or chats."),
    ] = None,
    targets: Annotated[
        list[str] | None,
        typer.Option(
            "--target", metavar="NAME=TIME", help="Such as p95_ttft=500ms. A bare ttft, tpot or e2el is p95."
        ),
    ] = None,
    types: Annotated[
        list[str] | None,
        typer.Option("--type", metavar="TYPE,TYPE", help="Only these TPU types or generations."),
    ] = None,
    capacity: Annotated[str | None, typer.Option(help="on-demand (the default), spot or flex-start.")] = None,
    measure: Annotated[
        bool, typer.Option("--measure", help="Try the best on leased TPUs. Needs --budget.")
    ] = False,
    budget: Annotated[
        float | None,
        typer.Option(callback=positive, metavar="DOLLARS", help="The most that all trials may cost."),
    ] = None,
    starts: Annotated[
        int | None, typer.Option(min=1, help="The most trials. Default: a fifth of all there are, up to 20.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The recipe's file, or - for stdout. With --measure, a folder."),
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", "-f", help="Replace the file. With --measure: do not ask.")
    ] = False,
    results: Results = None,
    name: options.NewName = None,
    project: options.Project = None,
    zone: Annotated[str | None, typer.Option("--zone", help="Only these zones.", metavar="ZONE,ZONE")] = None,
    sets: options.Sets = None,
    sandbox: options.InSandbox = False,
    run_setup: options.RunSetup = False,
) -> None:
    """Find the cheapest TPU, layout, flags and number of replicas for a load, and write its recipe."""
    from tpuctl.app import size as sizing
    from tpuctl.recipe.loader import Overrides

    session.nothing_bills_yet = True
    if measure != (budget is not None):
        raise UsageError("--measure and --budget go together.", "Example: --measure --budget 50")
    if prompts_file and input_tokens:
        raise UsageError("--prompts have their own lengths.", "Leave out --input-tokens.")
    overrides = Overrides(
        [*(sets or []), *([f"tpu.capacity={capacity}"] if capacity else [])], name, project, zone
    )
    base = sizing.load(subject, overrides)
    lengths = {
        "input_tokens": input_tokens,
        "output_tokens": output_tokens,
        "prompts": options.as_a_setting(prompts_file),
    }
    changes = [f"bench.{key}={value}" for key, value in lengths.items() if value is not None]
    changes += [*(["bench.prompts="] if input_tokens else []), *target_changes(targets or [])]
    question = sizing.Question(
        base,
        settings_of(base.to_json()["bench"], changes, "size"),
        has_output_tokens=bool(output_tokens),
        rate=rate,
        types=[one.strip() for listed in types or [] for one in listed.split(",")],
        overrides=overrides,
    )
    if budget is None:
        _write_the_best(session, sizing.by_estimate(session, question, results or []), output, force)
    else:
        session.sandbox = sandbox
        _measure(session, question, results or [], output, budget, starts, force, run_setup)


def _write_the_best(session: Session, sized: "Sized", output: Path | None, force: bool) -> None:
    from tpuctl.app.size import recipe_text

    answer = sized.answer
    document = {**answer.to_json(), "recipe": None, "text": None, "path": None}
    shown = _as_text(answer)
    if (best := answer.winner) and best.replicas:
        recipe = sized.choices.final_recipe(best.candidate, best.replicas, best.under_way, None)
        text = recipe_text(recipe, answer, is_sandbox=False)
        document |= {"recipe": recipe.to_json(), "text": text}
        if str(output) == "-":
            session.line(shown)
            shown = text.rstrip("\n")
        else:
            path = output or _free_path(f"{recipe.name}-sized", text, force)
            output_file.save(path, text, force or not output)
            document["path"] = str(path)
            shown += f"\n\nSaved {path}. Next: tpuctl plan {path}"
    session.result(document, shown)


def _free_path(stem: str, text: str, force: bool) -> Path:
    """Return the first numbered name that holds no other recipe."""
    paths = (Path(f"{stem}{f'-{number}' * (number > 1)}.yaml") for number in itertools.count(1))
    return next(
        path
        for path in paths
        if force or not path.exists() or (path.is_file() and path.read_bytes() == text.encode())
    )


def _measure(
    session: Session,
    question: "Question",
    results: list[Path],
    output: Path | None,
    budget: float,
    starts: int | None,
    force: bool,
    run_setup: bool,
) -> None:
    from tpuctl.app import size_trials
    from tpuctl.app.size import by_estimate
    from tpuctl.bench.result import SANDBOX_NOTICE
    from tpuctl.sizing.search import most_starts

    if output and (str(output) == "-" or output.suffix in (".yaml", ".yml")):
        raise UsageError("With --measure, --output is a folder for the trials, the report and the recipe.")
    digest = size_trials.digest_of(question, session.sandbox)
    folder = output or Path(f"size-{question.base.name}-{digest[:6]}")
    sized = by_estimate(session, question, results, folder)
    starts = starts or most_starts(sized.layouts)
    with size_trials.opened(folder, digest) as journal:
        session.nothing_bills_yet = not journal.open_lease
        _ask(session, sized, journal, folder, budget, starts, force)
        search = size_trials.new_search(session, sized, journal, folder, budget, starts, run_setup)
        error = None
        try:
            search.run()
        except BaseException as cause:
            error = as_error(cause)
            if not any(trial.runs for trial in journal.trials):
                raise
        answer, document = size_trials.conclude(session, sized, search, journal, folder, budget)
    if error:
        answer.verdict = (
            f"The search has not ended; the same command goes on with it. So far: {answer.verdict}"
        )
    files = "\n".join(f"Saved {path}" for path in (document["path"], document["report"]) if path)
    text = "\n\n".join([*([SANDBOX_NOTICE] if session.sandbox else []), _as_text(answer), files])
    session.conclude({**answer.to_json(), **document, "sandbox": session.sandbox}, text, error)


def _ask(
    session: Session,
    sized: "Sized",
    journal: "Journal",
    folder: Path,
    budget: float,
    starts: int,
    force: bool,
) -> None:
    from tpuctl.sizing.search import TRIAL_SECONDS, seconds_for

    offers = [each[0].offer for each in sized.layouts]
    cheapest = min(offers, key=lambda offer: offer.per_hour, default=None)
    if cheapest and not journal.leases and seconds_for(budget, cheapest.per_hour) < TRIAL_SECONDS:
        raise UsageError(
            f"${budget:,.2f} does not pay for one trial of {span(TRIAL_SECONDS)}: "
            f"the cheapest TPU, a {cheapest.tpu_type}, costs ${cheapest.per_hour:,.2f} an hour.",
            "Raise --budget.",
        )
    if best := sized.answer.winner:  # a recipe that cannot be a service is refused before it costs
        sized.choices.final_recipe(best.candidate, best.replicas or 1, 1, None)
    plan = [
        f"This makes up to {starts} trial{'s' * (starts != 1)}, on one TPU at a time, "
        "and chooses each from those before. "
        "Up to three more may be needed to confirm the winner. "
        f"A trial takes about {span(TRIAL_SECONDS)}. It spends at most ${budget:,.2f}: "
        "each TPU deletes itself in time, even if this command is killed.",
        f"The trials go to {folder}.",
    ]
    if journal.leases:
        done = sum(trial.is_over for trial in journal.trials)
        plan.append(f"It goes on from {done} trials there, which have cost ${journal.spent:,.2f} of that.")
    mark = "[sandbox] " if session.sandbox else ""
    session.progress.line(f"{_ranking(sized.answer)}\n", "", False)  # estimates for real TPUs
    session.line(paragraphs(plan, margin=len(mark)))
    if not force:
        session.progress.pause()
        prompts.require_leave_to_spend(f"{mark}Start?")


def _ranking(answer: "Answer") -> str:
    rows = answer.rows()
    more = f"\n{len(rows) - 1 - _SHOWN} more are in --json." if len(rows) - 1 > _SHOWN else ""
    head = paragraphs([f"For {answer.question}:"])
    return f"{head}\n\n{table(rows[: _SHOWN + 1])}{more}" if answer.entries else head


def _as_text(answer: "Answer") -> str:
    ruled_out = paragraphs(["Ruled out:", *(f"  {what}: {why}" for what, why in answer.ruled_out.items())])
    parts = [
        _ranking(answer),
        ruled_out if answer.ruled_out else "",
        paragraphs([answer.verdict, *answer.notes]),
    ]
    return "\n\n".join(filter(None, parts))
