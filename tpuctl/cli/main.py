"""The `tpuctl` command."""

import sys
from typing import Annotated

import typer

from tpuctl.cli import (
    batch,
    bench,
    chat,
    connect,
    cost,
    deploy,
    doctor,
    estimate,
    evaluate,
    export,
    expose,
    init,
    jobs,
    keys,
    manage,
    models,
    observe,
    planning,
    recipes,
    report,
    sandbox,
    service,
    size,
    smoke,
    teardown,
    tpu_types,
)
from tpuctl.cli.groups import Commands
from tpuctl.cli.session import Session, raise_on_signals, speed_up_imports
from tpuctl.display import output
from tpuctl.errors import UsageError, as_error
from tpuctl.version import __version__

app = typer.Typer(
    cls=Commands,
    help="From a recipe to a vLLM endpoint on a Google Cloud TPU.",
    epilog="To try it for free: tpuctl up qwen2-v6e --sandbox",
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # the rich form gives switches a type, and cuts long words short
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(deploy.up)
app.command()(connect.tunnel)
app.command()(teardown.down)
app.command()(observe.status)
app.command("list")(observe.list_deployments)
app.command()(observe.events)
app.command()(observe.logs)
app.command()(deploy.restart)
app.command()(deploy.stop)
app.command()(service.scale)
app.command()(service.rollback)
app.command()(manage.extend)
app.command()(manage.attach)
app.command()(teardown.gc)
app.command()(cost.cost)
app.command()(chat.chat)
app.command()(expose.expose)
app.command(cls=connect.TakesCommand)(connect.ssh)
app.command()(connect.cp)
app.command("exec", cls=connect.TakesCommand)(evaluate.execute)
app.command()(export.export)
app.command()(bench.bench)
app.command("bench compare")(bench.compare)
app.command(cls=connect.TakesCommand)(smoke.smoke)
app.command("run", cls=connect.TakesCommand)(jobs.run_script)
app.command()(batch.batch)
app.command()(init.init)
app.command()(estimate.estimate)
app.command()(size.size)
app.command("types")(tpu_types.list_types)
app.command()(recipes.recipes)
app.command()(recipes.schema)
app.command()(recipes.validate)
app.command()(planning.plan)
app.command()(doctor.doctor)
app.command()(report.report)
app.add_typer(models.app, name="models", cls=Commands)
app.add_typer(keys.app, name="keys", cls=Commands)
app.add_typer(jobs.app, name="jobs", cls=Commands)
app.add_typer(sandbox.app, name="sandbox", cls=Commands)


def _print_version(wanted: bool) -> None:
    if wanted:
        output.out(f"tpuctl {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    speed_up_imports()
    output.mask_uncaught_exceptions()
    raise_on_signals()
    args = sys.argv[1:]
    try:
        sys.exit(app(args, prog_name="tpuctl", standalone_mode=False))
    except KeyboardInterrupt as interrupt:
        sys.exit(as_error(interrupt).exit_code)
    except typer.TyperException as problem:
        own = args[: args.index("--")] if "--" in args else args
        path = getattr(getattr(problem, "ctx", None), "command_path", "tpuctl")
        if message := problem.format_message():
            Session("--json" in own, verbose=False).fail(UsageError(message, f"See `{path} --help`."))
        passes_on_a_status = args[0] == "run" or (args[0] in ("ssh", "exec") and own != args)
        sys.exit(connect.OWN_FAILURE if passes_on_a_status else UsageError.exit_code)
