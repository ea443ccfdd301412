"""`batch`."""

import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tpuctl.cli import options
from tpuctl.cli.session import Session, with_session
from tpuctl.errors import TpuctlError, UsageError

if TYPE_CHECKING:
    from tpuctl.batching.state import StateFolder

_DETACH = "--detach"
_START_SECONDS = 3600  # the background process checks the file again, which may be huge


@with_session
def batch(
    session: Session,
    source: Annotated[
        Path,
        typer.Argument(metavar="INPUT", help="JSON lines: OpenAI Batch requests, or plain request bodies."),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The answers. A second run goes on in it.")],
    on: Annotated[str | None, typer.Option("--on", metavar="NAME", help="An existing deployment.")] = None,
    url: Annotated[
        str | None, typer.Option(help="Any OpenAI-compatible endpoint. Its key: OPENAI_API_KEY.")
    ] = None,
    recipe: Annotated[str | None, typer.Option(help="TPUs made for it, and deleted after it.")] = None,
    tpus: Annotated[int | None, typer.Option(min=1, max=256, help="How many of those. Default: 1.")] = None,
    errors: Annotated[
        Path | None, typer.Option(help="The rows that failed. Default: OUTPUT with .errors in its name.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="Send every row to this model.")] = None,
    concurrency: Annotated[
        int | None, typer.Option(min=1, help="Rows under way on each server. Default: what keeps it full.")
    ] = None,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Send the rows of the error file again.")
    ] = False,
    ordered: Annotated[bool, typer.Option("--ordered", help="At the end, sort it like the input.")] = False,
    patience: Annotated[
        str, typer.Option(metavar="DURATION", help="How long a server may show no sign of work.")
    ] = "30m",
    price: Annotated[
        float | None, typer.Option(min=0, help="Dollars an hour, of one server. Default: the TPU's.")
    ] = None,
    detach: Annotated[bool, typer.Option(_DETACH, help="Check it, and carry on in the background.")] = False,
    project: options.Project = None,
    zone: options.Zone = None,
    sets: options.Sets = None,
    sandbox: options.InSandbox = False,
    run_setup: options.RunSetup = False,
    skip_checks: options.SkipChecks = False,
) -> None:
    """Answer a file of requests, each exactly once. Run it again to go on after any interruption."""
    from tpuctl.app import batch as use_case
    from tpuctl.app.batch_source import Where
    from tpuctl.batching import report
    from tpuctl.recipe.values import parse_duration

    try:
        seconds = parse_duration(patience)
    except ValueError as error:
        raise UsageError(f"--patience: {error}.", "Example: --patience 2h") from None
    where = Where(
        on=on, url=url, recipe=recipe, tpus=tpus, project=project, zone=zone, sets=sets or [], price=price,
        sandbox=sandbox, run_setup=run_setup, skip_checks=skip_checks,
    )  # fmt: skip
    request = use_case.Request(
        input=source, output=output, where=where, errors=errors, model=model, concurrency=concurrency,
        patience=seconds, retry_failed=retry_failed, ordered=ordered,
    )  # fmt: skip
    with use_case.opened(session, request) as work:
        detaches = detach and work.left
        if not detaches:
            work.run()
    document = work.document()
    if detaches:
        pid = _start_in_the_background(work.folder)
        log = str(work.folder.log)
        session.say(f"Carrying on in the background. Follow it with: tail -f {shlex.quote(log)}")
        session.say(f"To stop it: kill {pid}")
        session.result({**document, "pid": pid, "log": log}, None)
        return
    failed = None
    if document["failed"]:
        failed = TpuctlError(
            f"{document['failed']:,} of {document['total']:,} rows failed. {work.results.first_failure}",
            "To send them again, add --retry-failed.",
        )
    session.conclude(document, report.as_text(document), failed)


def _start_in_the_background(folder: "StateFolder") -> int:
    """Run this command again with no terminal, and return its process id once it holds the batch."""
    from tpuctl import background
    from tpuctl.clock import Clock

    process = background.spawn("tpuctl", [word for word in sys.argv[1:] if word != _DETACH], folder.log)
    for _ in Clock().polls(_START_SECONDS, slowest=0.05):
        if folder.holder == process.pid or process.poll() is not None:
            break
    if folder.holder != process.pid and process.poll():
        raise TpuctlError(f"The batch has ended: {background.last_line(folder.log)}", f"See {folder.log}")
    return process.pid
