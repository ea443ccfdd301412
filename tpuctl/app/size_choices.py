"""The TPUs, layouts and flags among which `size` chooses, and each one's recipe."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tpuctl.app import estimating
from tpuctl.bench.result import Result
from tpuctl.errors import RecipeError
from tpuctl.preflight import memory, sizing
from tpuctl.preflight.model_facts import ModelFacts
from tpuctl.preflight.prices import Prices
from tpuctl.recipe import accelerators
from tpuctl.recipe.accelerators import Accelerator
from tpuctl.recipe.loader import Overrides, reload
from tpuctl.recipe.models import Recipe
from tpuctl.recipe.server_args import Args
from tpuctl.sizing import estimate, learning
from tpuctl.sizing.candidates import DATA, FLAGS, TENSOR, Candidate, Goal, Offer, with_each_flag
from tpuctl.sizing.steps import Engine

SEARCHED = (TENSOR, DATA, *FLAGS)


@dataclass(frozen=True)
class Choices:
    """`base` has the workload under `bench`, and of the searched flags only those that are fixed."""

    base: Recipe
    facts: ModelFacts
    goal: Goal
    prices: Prices
    types: Sequence[Accelerator]
    zones_are_fixed: bool

    def candidates(self, results: Sequence[Result]) -> tuple[list[list[Candidate]], dict[str, str]]:
        """Return the candidates of each layout that can work, and why each other layout or type cannot."""
        layouts = []
        unfit = {}
        runs = learning.runs_of(self.base.serve[0].model, Engine(self.facts, "", {}), results)
        for tpu in self.types:
            problems = {}
            try:
                offer = self._offer(tpu)
                sizes = list(self._sizes(tpu))
            except RecipeError as error:
                unfit[tpu.name] = error.message
                continue
            for flags in sizes:
                layout = Candidate(
                    self.goal, offer, Engine(self.facts, tpu.generation, flags), learning.Learnt()
                )
                try:
                    engine = self._engine(offer, flags)
                except RecipeError as error:
                    problems[layout.layout] = error.message
                    continue
                ways = estimate.unlike(engine, tpu, self.goal.load)
                learnt = estimate.widened(learning.learn(engine, runs), ways)
                layouts.append(
                    with_each_flag(replace(layout, engine=engine, learnt=learnt, unlike=tuple(ways)))
                )
            unfit |= {tpu.name: list(problems.values())[-1]} if len(problems) == len(sizes) else problems
        return layouts, unfit

    def recipe(self, offer: Offer, flags: Args, start: dict[str, Any] | None = None) -> dict[str, Any]:
        """Return the stored form of the recipe for one TPU of this kind."""
        stored = copy.deepcopy(start or self.base.to_json())
        stored.pop("service", None)
        tpu = stored["tpu"]
        if not start and tpu["type"] != offer.tpu_type:
            tpu["runtime_version"] = None
            if "tpu7x" in (tpu["type"][:5], offer.tpu_type[:5]):
                tpu["api"] = None
        tpu |= {"type": offer.tpu_type, "zones": list(offer.zones)}
        chosen = {flag: value for flag, value in flags.items() if (flag, value) != (DATA, 1)}
        stored["serve"][0]["args"] |= chosen
        return stored

    def final_recipe(
        self, candidate: Candidate, replicas: int, under_way: float, locked: dict[str, Any] | None
    ) -> Recipe:
        """Return the recipe to serve with. `locked` is that of a trial, with all that it resolved."""
        stored = self.recipe(candidate.offer, dict(candidate.flags), locked)
        base = self.base.to_json()
        stored |= {part: base[part] for part in ("name", "limits", "bench", "ssh", "cache")}
        stored["tpu"] = base["tpu"] | {
            field: stored["tpu"][field] for field in ("type", "zones", "runtime_version", "api")
        }
        if replicas > 1 or self.base.service:
            rules = {"replicas": replicas, "concurrency": max(math.ceil(under_way), 1)}
            stored["service"] = {**base.get("service", {}), **rules}
            stored["limits"]["idle"] = None
            stored["tpu"]["race"] = False
        return reload(stored, Overrides())

    def _offer(self, tpu: Accelerator) -> Offer:
        stated = self.base.tpu
        capacity = stated.capacity[0]
        if (stated.reservation or stated.runtime_version) and tpu.generation != stated.type.partition("-")[0]:
            raise RecipeError(f"The recipe's reservation or image is for a {stated.type}.")
        offered = accelerators.zones_for(tpu.name, capacity)
        zones = [
            zone
            for zone in stated.zones
            if zone in offered or (self.zones_are_fixed and tpu.name == stated.type)
        ]
        if self.zones_are_fixed and not zones:
            raise RecipeError(f"Google does not list it in {', '.join(stated.zones)}.")
        priced = {zone: self.prices.per_hour(tpu.name, zone, capacity) for zone in zones or offered}
        known = {zone: price for zone, price in priced.items() if price is not None}
        if not known:
            raise RecipeError(f"Its price for {capacity} is unknown. Your prices.yaml can give it.")
        zones = [zone for zone, price in known.items() if zones or price == min(known.values())]
        if not stated.zones or zones[0] not in stated.zones:  # one region, so that a bucket can be near
            zones = [
                zone for zone in zones if accelerators.region_of(zone) == accelerators.region_of(zones[0])
            ]
        dearest = max(zones, key=known.__getitem__)
        floor = self.base.service.on_demand if self.base.service and capacity == "spot" else 0
        on_demand = self.prices.per_hour(tpu.name, dearest, "on-demand") or known[dearest]
        price = self.prices.of_chip(tpu.name, dearest, capacity)
        return Offer(
            tpu.name,
            tuple(zones),
            capacity,
            known[dearest],
            price.date if price else None,
            (on_demand,) * floor,
        )

    def _sizes(self, tpu: Accelerator) -> Iterator[Args]:
        """Yield the tensor and data parallelism that fill the TPU, by rising tensor parallelism."""
        fixed = self.base.serve[0].args
        open_args = {flag: value for flag, value in fixed.items() if flag not in (TENSOR, DATA)}
        devices = tpu.devices // memory.devices_used(open_args)
        tensors = sizing.tensor_parallel_sizes(open_args, self.facts, tpu.devices)
        # Upstream runs data parallelism on one host only, and a copy on half a chip is no faster.
        pairs = [
            (n, devices // n)
            for n in tensors
            if n == devices or (tpu.hosts == 1 and n >= tpu.family.devices_per_chip)
        ]
        pairs = [
            pair
            for pair in pairs
            if all(
                memory.degree(fixed, kind) == size
                for kind, size in zip(("tensor", "data"), pair, strict=True)
                if f"{kind}-parallel-size" in fixed
            )
        ]
        if not (pairs and devices):
            why = (
                "the parallelism that was set"
                if open_args != fixed
                else f"the model's {self.facts.heads} heads"
            )
            raise RecipeError(f"Its {tpu.devices} devices cannot be filled with {why}.")
        for tensor, data in pairs:
            yield {TENSOR: tensor, DATA: data}

    def _engine(self, offer: Offer, flags: Args) -> Engine:
        """Return the layout's engine, or raise why it cannot work. A doubtful fit is not worth a trial."""
        recipe = reload(self.recipe(offer, flags), Overrides())
        engine, checks = estimating.engine_of(recipe, recipe.serve[0], self.facts, self.prices)
        for check in checks:
            if check.status == "fail" or (
                check.status == "warning" and check.name in ("fit", "disk") and check.made
            ):
                raise RecipeError(self._briefly(engine) if check.name == "fit" else check.message)
        return engine

    def _briefly(self, engine: Engine) -> str:
        budget = memory.budget(self.facts, engine.args, accelerators.FAMILIES[engine.generation].hbm_gib)
        needed = budget.needs(memory.context_length(engine.args) or 1)
        sums = f"The weights and one request need {memory.gib(needed)} of {memory.gib(budget.usable_bytes)}"
        return f"{sums}{', too tight to rely on' if needed < budget.usable_bytes else ''}."
