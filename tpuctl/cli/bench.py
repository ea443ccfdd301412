"""`bench` and `bench compare`."""

import functools
import os
import re
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tpuctl import paths
from tpuctl.cli import options
from tpuctl.cli.session import Session, with_session
from tpuctl.errors import RecipeError, UsageError

if TYPE_CHECKING:
    from tpuctl.recipe.bench import Bench


class Side(StrEnum):
    vm = "vm"
    client = "client"


def _setting(*flags: str, text: str, metavar: str = "N") -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(
        *flags, help=text, metavar=metavar, rich_help_panel="Workload (default: the recipe's `bench`)"
    )
    return option


Output = Annotated[
    Path | None, typer.Option("--output", "-o", help="A folder, or FILE.json, with FILE.html beside it.")
]


@with_session
def bench(
    session: Session,
    name: options.Name = None,
    side: Annotated[
        Side | None, typer.Option("--from", help="Send from the VM (the default), or through the tunnel.")
    ] = None,
    url: Annotated[
        str | None, typer.Option(help="Any OpenAI-compatible endpoint. Its key: OPENAI_API_KEY.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="Which model, if there are several.")] = None,
    recipe: Annotated[str | None, typer.Option(help="Take the workload from this recipe.")] = None,
    price: Annotated[float | None, typer.Option(min=0, help="Dollars an hour. Default: the TPU's.")] = None,
    label: Annotated[str | None, typer.Option(help="Its name in reports.")] = None,
    output: Output = None,
    skip_checks: options.SkipChecks = False,
    requests: Annotated[str | None, _setting("--requests", "--num-prompts", text="In each run.")] = None,
    input_tokens: Annotated[
        str | None, _setting("--input-tokens", text="Prompt lengths to sweep.", metavar="N,N")
    ] = None,
    output_tokens: Annotated[str | None, _setting("--output-tokens", text="The length of an answer.")] = None,
    rates: Annotated[
        str | None,
        _setting("--rates", "--request-rate", text="Requests a second to sweep, or inf.", metavar="N,N"),
    ] = None,
    concurrency: Annotated[
        str | None, _setting("--concurrency", "--max-concurrency", text="The most requests in flight.")
    ] = None,
    prompts: Annotated[
        str | None, _setting("--prompts", text="Your own, as text lines or JSON lines.", metavar="FILE")
    ] = None,
    targets: Annotated[
        list[str] | None,
        _setting(
            "--target",
            text="For each request, as ttft=500ms, or for a run, as p95_tpot=50ms.",
            metavar="NAME=TIME",
        ),
    ] = None,
    max_rate: Annotated[
        bool, typer.Option("--max-rate", help="Search for the highest rate that meets the targets.")
    ] = False,
    sweeps: Annotated[
        list[str] | None,
        _setting(
            "--sweep", text="Restart the server with each, as in max-num-seqs=64,128.", metavar="FLAG=A,B"
        ),
    ] = None,
    sets: Annotated[
        list[str] | None,
        _setting("--set", text="Any other field, as in bench.warmup=0.", metavar="KEY=VALUE"),
    ] = None,
) -> None:
    """Measure throughput, latency and cost, and save the results as JSON and an HTML report."""
    from tpuctl.app import bench_results
    from tpuctl.app.benchmark import Benchmark
    from tpuctl.bench.prompt_file import read_prompts
    from tpuctl.cli.bench_text import as_text
    from tpuctl.recipe.loader import Overrides, load

    session.nothing_bills_yet = bool(url)
    if url and (name or side):
        raise UsageError("--url takes the place of NAME and --from.")
    if others := [one.partition("=")[0] for one in sets or [] if not one.startswith("bench")]:
        raise UsageError(
            f"Here --set is for `bench` only, not {others[0]}.", "Use --sweep, or the --set of `restart`."
        )
    if prompts and input_tokens:
        raise UsageError("--input-tokens is for random prompts, and --prompts have their own lengths.")
    if max_rate and (rates or concurrency):
        raise UsageError("--max-rate chooses the load by itself.", "Leave out --rates and --concurrency.")
    if bare := [one for one in sweeps or [] if "=" not in one]:
        raise UsageError(f"{bare[0]} has no value.", "Example: --sweep max-num-seqs=64,128")
    plain = {"requests": requests, "input_tokens": input_tokens, "output_tokens": output_tokens}
    plain |= {"rates": rates, "concurrency": concurrency, "prompts": options.as_a_setting(prompts)}
    changes = [
        *(["bench.requests="] if prompts else []),  # one for each prompt, unless it is given too
        *(sets or []),
        *(f"bench.{key}={value}" for key, value in plain.items() if value is not None),
        *([f"bench.max_rate={max_rate}".lower()] if max_rate or rates else []),
        *target_changes(targets or []),
        *(f"bench.sweep.{sweep.removeprefix('serve.args.')}" for sweep in sweeps or []),
    ]
    deployment = None if url else session.deployment(name)
    base = (
        deployment.record.effective.to_json()["bench"] if deployment and deployment.record.has_recipe else {}
    )
    if recipe:
        base = load(recipe, Overrides(), paths.defaults_file()).to_json()["bench"]
    settings = settings_of(base, changes)
    own = read_prompts(settings)
    if deployment:
        side = side or (Side.client if deployment.record.service else Side.vm)
        result = bench_results.new_result(
            session, label or deployment.record.name, side.value, settings, price
        )
        work = functools.partial(
            Benchmark(session, deployment, settings, own, result, model).run, skip_checks
        )
    else:
        from tpuctl.client.endpoint import Http

        http = Http.at(str(url), os.environ.get("OPENAI_API_KEY"))
        result = bench_results.new_result(session, label or http.url.split("/")[2], "url", settings, price)
        work = functools.partial(bench_results.of_url, session, http, model, settings, own, result)
    files, error = bench_results.measure_and_save(result, bench_results.stem_for(output, result), work)
    text = f"{as_text([result])}\n\nSaved {files['json']} and {files['html']}"
    session.conclude({**result.model_dump(mode="json"), "files": files}, text, error)


@with_session
def compare(
    session: Session,
    files: Annotated[
        list[Path], typer.Argument(metavar="RESULT...", help="The .json files of `tpuctl bench`.")
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Also write an HTML report here.")
    ] = None,
) -> None:
    """Put saved benchmarks side by side, with how far their greedy answers agree."""
    from dataclasses import asdict

    from tpuctl.app.bench_results import require_folder
    from tpuctl.bench import compare as comparing
    from tpuctl.bench import report, result
    from tpuctl.cli.bench_text import as_text

    session.nothing_bills_yet = True
    results = [result.load(file) for file in files]
    if len({one.label for one in results}) < len(results):
        for number, one in enumerate(results, start=1):
            one.label = f"{one.label} #{number}"
    if output:
        if output.suffix == ".json":
            raise UsageError(f"--output is the HTML report, and would replace {output}.", "End it in .html.")
        require_folder(output.parent)
        output.write_text(report.page(results), encoding="utf-8")
    document = {
        "results": [one.model_dump(mode="json") for one in results],
        "agreement": [asdict(agreement) for agreement in comparing.agreements(results)],
        "warnings": comparing.differences(results),
        "report": output and str(output),
        "sandbox": any(one.sandbox for one in results),
    }
    session.result(document, as_text(results) + (f"\n\nSaved {output}" if output else ""))


def target_changes(typed: list[str]) -> list[str]:
    """Return each --target as a change to a recipe. People write p95_ttft, ttft_p95 and TTFT:p95."""
    changes = []
    for target in (target for listed in typed for target in listed.split(",")):
        if not (found := re.fullmatch(r"([^<=]+)(?:<=|<|=)(.*)", target)):
            raise UsageError(
                f"{target} has no value.", "Examples: --target ttft=500ms --target p95_tpot=50ms"
            )
        words = re.split(r"[-_:@ ]+|\.(?!\d)", found[1].strip().lower())
        limit = found[2].strip()
        if words[-1] == "ms" and limit[-1:].isdigit():
            limit += "ms"
        words = sorted(
            (word for word in words if word != "ms"), key=("ttft", "tpot", "itl", "e2el").__contains__
        )
        changes.append(f"bench.targets.{'_'.join(words)}={limit}")
    return changes


def settings_of(base: object, changes: list[str], command: str = "bench") -> "Bench":
    from tpuctl.recipe.loader import Overrides, reload

    try:
        return reload({"name": "bench", "tpu": {"type": "v6e-1"}, "bench": base}, Overrides(changes)).bench
    except RecipeError as error:
        raise UsageError(
            re.sub(r"(the recipe|--set \S+): ", "", error.message), f"See `tpuctl {command} --help`."
        ) from None
