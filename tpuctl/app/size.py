"""`size`: from a model or a recipe and a load to the cheapest way to serve it, by estimate."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tpuctl import paths
from tpuctl.app import checks, estimating, recipes
from tpuctl.app.app import App
from tpuctl.app.size_choices import SEARCHED, Choices
from tpuctl.bench import saved
from tpuctl.bench.prompt_file import entries_in
from tpuctl.bench.result import Result
from tpuctl.client.request_form import text_of
from tpuctl.errors import UsageError
from tpuctl.preflight import memory
from tpuctl.preflight.check import refusal
from tpuctl.preflight.model_facts import ModelFacts
from tpuctl.preflight.prices import Prices
from tpuctl.recipe import accelerators, loader
from tpuctl.recipe.accelerators import Accelerator
from tpuctl.recipe.bench import Bench
from tpuctl.recipe.loader import Overrides
from tpuctl.recipe.models import Limits, Recipe
from tpuctl.recipe.writer import as_yaml
from tpuctl.sizing import answer as answers
from tpuctl.sizing.answer import Answer
from tpuctl.sizing.candidates import Candidate, Goal
from tpuctl.sizing.chips import CHIPS
from tpuctl.sizing.steps import Load

_BYTES_A_TOKEN = 4
_SHORTEST_CONTEXT = 2048


@dataclass(frozen=True)
class Question:
    base: Recipe
    workload: Bench
    has_output_tokens: bool  # which was given, and so wins over a file's answers
    rate: float
    types: Sequence[str]
    overrides: Overrides


@dataclass(frozen=True)
class Sized:
    choices: Choices
    layouts: list[list[Candidate]]
    answer: Answer
    model_commit: str | None = None
    has_own_queue_limit: bool = False


def load(reference: str, overrides: Overrides) -> Recipe:
    """Load a recipe, or make one for a model."""
    if any(one.startswith(("service.replicas", "service.concurrency")) for one in overrides.sets):
        raise UsageError("`size` chooses a service's replicas and concurrency.", "Set them in its result.")
    if loader.exists(reference) or reference.endswith((".yaml", ".yml", ".json")):
        recipe = recipes.load(reference, overrides, skip_checks=False)
    else:
        model = loader.from_flags(
            {"MODEL": ("serve.model", recipes.source_of(reference)), "": ("tpu.type", "v6e-1")}, Overrides()
        )
        server = model.serve[0]
        fields = {
            "name": loader.name_from(server.model.rstrip("/").rpartition("/")[2]) or "model",
            "tpu": {"type": "v6e-1"},
            "serve": {"model": server.model, "revision": server.revision},
        }
        recipe = loader.from_mapping(fields, overrides, paths.defaults_file())
        if not (recipe.limits.lifetime or any(one.startswith("limits.lifetime=") for one in overrides.sets)):
            recipe = loader.reload(recipe.to_json(), Overrides(["limits.lifetime=4h"]))
    recipe, found = checks.settle_flags(recipe, None)
    if error := refusal(found, can_skip=False):
        raise error
    estimating.server_of(recipe)
    if len(recipe.serve) > 1 or recipe.serve[0].chips or recipe.tpu.existing:
        raise UsageError(
            "`size` chooses whole, new TPUs for one model.", "Give it the model in place of the recipe."
        )
    return recipe


def by_estimate(
    app: App, question: Question, results: Sequence[Path], own_folder: Path | None = None
) -> Sized:
    """Rank the candidates. The benchmarks in `own_folder` are left to the search that made them."""
    facts, commit = estimating.facts_of(app, question.base, question.base.serve[0], asks_the_hub=True)
    found = saved.find(results).items()
    own = [result for path, result in found if not (own_folder and path.is_relative_to(own_folder.resolve()))]
    return replace(rank(question, facts, own), model_commit=commit)


def rank(question: Question, facts: ModelFacts, own: Sequence[Result]) -> Sized:
    recipe = question.base
    server = recipe.serve[0]
    workload, load, longest = _lengths(question)
    stored = recipe.to_json()
    stored["serve"][0]["args"] = {}
    own_sets = [one for one in question.overrides.sets if "args" in one.partition("=")[0].split(".")]
    fixed = checks.settle_flags(loader.reload(stored, Overrides(own_sets)), None)[0].serve[0].args
    args = {flag: value for flag, value in server.args.items() if flag not in SEARCHED or flag in fixed}
    stored["serve"][0]["args"] = {**args, "max-model-len": _context(recipe, facts, longest)}
    stored["bench"] = workload.model_dump(mode="json")
    prices = Prices(paths.prices_file())
    controller = prices.of_controller(recipe.service.controller.machine if recipe.service else "e2-medium")
    goal = Goal(question.rate, load, workload.targets.of_a_run, controller or 0, bool(recipe.service))
    tpu = recipe.tpu
    is_tied = bool(tpu.zones and (question.overrides.zone or tpu.subnetwork or tpu.disks or tpu.reservation))
    choices = Choices(loader.reload(stored, Overrides()), facts, goal, prices, _types(question), is_tied)
    layouts, unfit = choices.candidates(own)
    answer = answers.estimated(goal, layouts, unfit)
    answer.notes = _notes(answer, workload)
    has_own_queue_limit = recipe.limits.queue != Limits().queue or any(
        one.startswith("limits.queue=") for one in question.overrides.sets
    )
    return Sized(choices, layouts, answer, has_own_queue_limit=has_own_queue_limit)


def recipe_text(recipe: Recipe, answer: Answer, is_sandbox: bool) -> str:
    assert answer.winner
    basis = "An estimate, not a measurement: check it with `tpuctl size --measure` or `tpuctl bench`."
    if answer.winner.is_derated:
        basis = f"It assumes {answer.winner.rate:.3g} a second of a replica: a higher rate did not hold."
    elif answer.winner.is_measured:
        basis = f"One replica was measured to bear {answer.winner.rate:.3g} a second."
    if is_sandbox:
        basis = "Measured in the sandbox, which says nothing about a TPU."
    return f"# Sized for {answer.question}.\n# {basis}\n{as_yaml(recipe)}"


def _lengths(question: Question) -> tuple[Bench, Load, int]:
    """Return the workload, its mean lengths, and the tokens of its longest request."""
    workload = question.workload.model_copy(
        update={"max_rate": False, "rates": ["inf"], "sweep": {}, "concurrency": None, "requests": None}
    )
    if not workload.prompts:
        if len(workload.input_tokens) > 1:
            raise UsageError(
                "`size` needs one length of prompt.", "Give it with --input-tokens, or use --prompts."
            )
        load = Load(workload.input_tokens[0], workload.output_tokens)
        return workload, load, int(sum(load))
    count = read = longest = longest_chat = answered = written = 0
    for entry in entries_in(Path(workload.prompts)):
        tokens = _tokens_in(text_of(entry.prompt))
        count += 1
        read += tokens
        answer = _tokens_in(entry.answer) if entry.answer else 0
        longest = max(longest, tokens)
        longest_chat = max(longest_chat, tokens + answer)
        answered += bool(answer)
        written += answer
    if answered and not question.has_output_tokens:
        workload = workload.model_copy(update={"output_tokens": round(written / answered)})
    longest = max(longest + workload.output_tokens, 0 if question.has_output_tokens else longest_chat)
    return workload, Load(round(read / count), workload.output_tokens), longest


def _tokens_in(text: str) -> int:
    return max(math.ceil(len(text.encode(errors="replace")) / _BYTES_A_TOKEN), 1)


def _context(recipe: Recipe, facts: ModelFacts, longest: int) -> int:
    """Return the recipe's context, or else a power of two with room for the longest request."""
    stated = memory.context_length(recipe.serve[0].args)
    if (limit := stated or facts.positions) and longest > limit:
        whose = "the recipe's" if stated else "the model's"
        raise UsageError(
            f"The longest request has about {longest:,} tokens, and {whose} context is {limit:,}.",
            "Shorten the requests, or add --set serve.args.max-model-len=",
        )
    roomy: int = 2 ** math.ceil(math.log2(max(longest * 1.25, _SHORTEST_CONTEXT)))
    return stated or min(roomy, facts.positions or roomy)


def _types(question: Question) -> list[Accelerator]:
    names = list(question.types)
    if any(one.startswith("tpu.type=") for one in question.overrides.sets):
        names.append(question.base.tpu.type)
    found = []
    for name in names:
        generation = {"v5e": "v5litepod"}.get(name.lower(), name.lower())
        if of_it := [tpu for tpu in accelerators.for_serving() if tpu.generation == generation]:
            found += of_it
            continue
        try:
            shape = accelerators.lookup(accelerators.normalise_type(name))
        except ValueError as error:
            raise UsageError(f"--type: {error}.", "`tpuctl types` lists them.") from None
        if not (shape and shape.generation in CHIPS):
            raise UsageError(f"tpuctl has no figures for {name}.", "`tpuctl types` lists those that it has.")
        found.append(shape)
    return list(dict.fromkeys(found)) or accelerators.for_serving()


def _notes(answer: Answer, workload: Bench) -> list[str]:
    notes = []
    if workload.prompts:
        notes.append(
            f"The lengths are from {Path(workload.prompts).name}, at {_BYTES_A_TOKEN} bytes a token."
        )
    if winner := answer.winner:
        one = winner.candidate
        counts = [replace(winner, rate=rate).replicas for rate in (winner.rates.high, winner.rates.low)]
        if counts[0] != counts[1]:
            slowest = f"{counts[1]} at its slow end" if counts[1] else "at its slow end none would do"
            notes.append(f"It would take {counts[0]} at the fast end of the estimate's range, and {slowest}.")
        if one.unlike:
            notes.append(
                f"No published result that the estimate rests on is like it: {'; '.join(one.unlike)}."
            )
        if one.learnt.runs:
            notes.append(f"{one.learnt.runs} of your own benchmark runs have refined the estimate.")
    if any(not name.endswith("tpot") for name in answer.goal.targets):
        notes.append(
            "The time to the first token is only guessed at. Only --measure shows that a target holds."
        )
    return notes
