"""`smoke`."""

import functools
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tpuctl.cli import options
from tpuctl.cli.session import Session, with_session
from tpuctl.display.text import wrapped_table
from tpuctl.errors import TpuctlError

if TYPE_CHECKING:
    from tpuctl.app.smoke import Smoke
    from tpuctl.recipe.models import Recipe


@with_session
def smoke(
    session: Session,
    recipe: options.RecipeArgument,
    name: Annotated[
        str | None, typer.Option("--name", help="Name the deployment. Default: a unique one.")
    ] = None,
    project: options.Project = None,
    zone: options.Zone = None,
    sets: options.Sets = None,
    sandbox: options.InSandbox = False,
    skip_checks: options.SkipChecks = False,
    with_bench: Annotated[
        bool, typer.Option("--bench", help="Benchmark it too. Implied by bench.at_least or bench.at_most.")
    ] = False,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The folder for results and logs. Default: smoke-NAME."),
    ] = None,
    junit: Annotated[
        Path | None, typer.Option(help="The JUnit file. Default: junit.xml in that folder.")
    ] = None,
) -> None:
    """For CI: up, check the endpoint, run your command against it, and down, whatever happened."""
    from tpuctl.app import recipes
    from tpuctl.app.bench_results import require_folder
    from tpuctl.app.smoke import Options, Smoke
    from tpuctl.cli.bench_text import as_text
    from tpuctl.display.job_output import Printer, bytes_to
    from tpuctl.plan.short_lived import short_lived
    from tpuctl.recipe.loader import Overrides

    session.sandbox = sandbox
    session.nothing_bills_yet = True
    requested = short_lived(
        recipes.load(recipe, Overrides(sets or [], name, project, zone), skip_checks), name
    )
    folder = output or Path(f"smoke-{requested.name}")
    report = junit or folder / "junit.xml"
    printer = Printer(1, bytes_to(sys.stderr) if session.as_json else None)
    chosen = Options(
        folder=folder,
        command=session.trailing,
        show_output=functools.partial(printer, 0),
        end_output=printer.close,
        with_bench=with_bench,
        show_bench=lambda result: session.line(as_text([result])),
        skip_checks=skip_checks,
    )
    test = Smoke(session, requested, chosen)
    require_folder(folder)
    require_folder(report.parent)
    _conclude(session, test, requested, folder, report, test.run())


def _conclude(
    session: Session, test: "Smoke", recipe: "Recipe", folder: Path, report: Path, error: TpuctlError | None
) -> None:
    from tpuctl.cli import junit
    from tpuctl.deployment.summary import summarise

    cases = list(test.cases.values())
    suite = "tpuctl.smoke.sandbox" if session.sandbox else "tpuctl.smoke"
    try:
        report.write_bytes(
            junit.document(suite, cases, {"name": recipe.name, "accelerator": recipe.tpu.type}, test.printed)
        )
    except OSError as problem:
        error = error or TpuctlError(f"Cannot write {report}: {problem.strerror}.")
    document = {
        **(summarise(session.current).to_json() if session.current else {"name": recipe.name}),
        **test.found,
        "sandbox": session.sandbox,
        "passed": not error,
        "checks": [{**asdict(case), "name": case.name.lower()} for case in cases],
        "junit": str(report),
        "output": str(folder),
    }
    rows = [[case.status, case.name, case.message.partition("\n")[0][:120]] for case in cases]
    where = "in the sandbox, with no TPU" if session.sandbox else f"on a {recipe.tpu.type}"
    session.conclude(
        document,
        f"{wrapped_table(rows)}\n{'Failed' if error else 'Passed'} {where}. Results: {folder}",
        error,
    )
