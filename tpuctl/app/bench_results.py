"""A benchmark's result: making one, measuring any URL into it, and saving it. `smoke` uses this too."""

import functools
import os
from collections.abc import Callable
from pathlib import Path

from tpuctl.app.app import App
from tpuctl.bench import client, costs, report, saved
from tpuctl.bench.measure import Subject, measure
from tpuctl.bench.result import Costs, Result, Source, Variant
from tpuctl.client.endpoint import Http
from tpuctl.client.request_form import Prompt
from tpuctl.errors import CheckFailedError, ServerError, TpuctlError, UsageError, as_error
from tpuctl.recipe.bench import Bench
from tpuctl.recipe.loader import name_from
from tpuctl.version import __version__


def new_result(app: App, label: str, source: Source, settings: Bench, price: float | None) -> Result:
    return Result(
        label=label,
        created_at=app.context.clock.now().replace(microsecond=0),
        sandbox=app.sandbox,
        source=source,
        settings=settings.model_dump(mode="json"),
        costs=Costs(per_hour=price),
    )


def of_url(
    app: App, http: Http, model: str | None, settings: Bench, own: list[Prompt], result: Result
) -> None:
    if settings.sweep:
        raise UsageError("A sweep restarts the server, so it needs a deployment.", "Add --set bench.sweep=")
    result.provenance = {"tpuctl": __version__, "url": http.url}
    result.variants.append(Variant())
    try:
        subject = Subject(http.ask, functools.partial(client.run, http), model)
        measure(subject, settings, own, result, result.variants[0], app.emit)
    finally:
        costs.settle(result, None)


def stem_for(output: Path | None, result: Result) -> Path:
    """Return the files' path without a suffix. It is tried now, and not after an hour of measuring."""
    name = f"bench-{name_from(result.label)}-{result.created_at:%Y%m%d-%H%M%S}"
    if output and output.suffix in (".json", ".html"):
        stem = output.with_suffix("")
    else:
        stem = (output or Path()) / name
    if result.settings["prompts"] == os.path.abspath(f"{stem}.json"):
        raise UsageError(f"The results would replace the prompts in {stem}.json.", "Choose another --output.")
    require_folder(stem.parent)
    return stem


def require_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"Cannot make {folder}: {error.strerror}.", "Choose another --output.") from None
    if not os.access(folder, os.W_OK):
        raise UsageError(f"Cannot write in {folder.absolute()}.", "Choose another --output.")


def measure_and_save(
    result: Result, stem: Path, work: Callable[[], None]
) -> tuple[dict[str, str], TpuctlError | None]:
    """Do the work, and save what it measured even if it fails. Return the files, and why it did not pass."""
    try:
        work()
        error = _verdict(result)
    except BaseException as cause:
        error = as_error(cause)
        if not result.runs:
            raise
        result.note(f"It did not finish: {error.message}")
    files = {"json": f"{stem}.json", "html": f"{stem}.html"}
    Path(files["json"]).write_text(result.masked().model_dump_json(indent=2) + "\n", encoding="utf-8")
    Path(files["html"]).write_text(report.page([result]), encoding="utf-8")
    saved.remember(Path(files["json"]), result)
    return files, error


def _verdict(result: Result) -> TpuctlError | None:
    if not any(run.figures["completed"] for run in result.runs):
        return ServerError("No request of the benchmark was answered.", "Its errors are in the results.")
    missed = [f"{run.title}: {miss}." for run in result.runs for miss in run.missed]
    if result.settings["at_least"] or result.settings["at_most"]:
        missed += [f"{variant.title} was not measured." for variant in result.variants if variant.error]
    if result.settings.get("max_rate"):  # its search must pass the thresholds on the way
        found = [variant.max_rate and variant.max_rate.rate for variant in result.variants]
        hint = "Loosen a target, or measure a faster server."
        return None if any(found) else CheckFailedError("No rate meets the targets.", hint)
    if missed:
        return CheckFailedError("\n".join(missed), "The thresholds are bench.at_least and bench.at_most.")
    return None
