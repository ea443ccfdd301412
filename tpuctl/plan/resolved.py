"""A plan with what has been resolved for it so far: by tpuctl's defaults, the Hub or the VM."""

from dataclasses import replace
from typing import Self

from tpuctl.engines.base import Engine
from tpuctl.engines.registry import ENGINES, engine_of
from tpuctl.plan.pins import Pins
from tpuctl.plan.plan import Plan
from tpuctl.preflight.known_models import known_facts
from tpuctl.preflight.model_facts import ModelFacts
from tpuctl.preflight.support import task_under
from tpuctl.recipe.models import Recipe
from tpuctl.recipe.serve import Server
from tpuctl.state.record import Record


class Resolved:
    """A plan, plus the pins and facts that are added while it is checked or applied. It is mutable."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.recipe = plan.effective
        self.before = plan.before
        self.pins = Pins(plan.earlier_pins, plan.pins)
        self.facts = dict(plan.facts)
        self.working: set[str] | None = None  # the served names that work on the VM, once it has been asked

    @classmethod
    def of_recipe(cls, recipe: Recipe, before: Record | None = None) -> Self:
        return cls(Plan.of(recipe, recipe, before))

    @classmethod
    def of_record(cls, record: Record, recipe: Recipe) -> Self:
        """Return what a deployment has resolved for one of its own recipes, with nothing looked up."""
        plan = Plan.of(record.requested, recipe, record)
        return cls(replace(plan, facts=record.model_facts, upload_digests=record.upload_digests))

    def freeze(self) -> Plan:
        """Return a plan that has everything resolved so far."""
        return replace(self.plan, pins=self.pins.used, earlier_pins=self.pins.all(), facts=self.facts)

    @property
    def engine(self) -> Engine:
        """The engine that is installed. It stays when its last model is unloaded."""
        unloaded = self.before.unloaded_servers if self.before else []
        kinds = [engine_of(server) for server in self.recipe.serve or unloaded] or [ENGINES["vllm"]]
        if self.recipe.install.version:
            kinds.append(ENGINES["vllm"])
        return next((kind for kind in kinds if kind.pinned_version), kinds[0])

    def commit_of(self, server: Server) -> str | None:
        commit: str | None = (self.pins.get(*model_pin(server)) or {}).get("commit")
        return commit

    def at_its_commits(self, server: Server) -> Server:
        """Return the entry with the commits that its model and its adapters have been resolved to."""
        adapters = {
            one.served_name: f"{one.model}@{commit}"
            for one in server.adapter_entries
            if (commit := self.commit_of(one))
        }
        revision = self.commit_of(server) or server.revision
        return server.model_copy(update={"revision": revision, "adapters": {**server.adapters, **adapters}})

    def version_of(self, server: Server) -> str:
        """Return the key of a model's facts."""
        return f"{server.model}@{self.commit_of(server)}"

    def facts_of(self, server: Server) -> ModelFacts | None:
        return self.facts.get(self.version_of(server)) or known_facts(server.model)

    def task_of(self, server: Server) -> str | None:
        """Return what the server does with its model, or None if that is not known."""
        return task_under(server.args, self.facts_of(server))


def model_pin(server: Server) -> tuple[str, list[str | None]]:
    revision = f"@{server.revision}" if server.revision else ""  # two servers may have two of one model
    return f"model:{server.model}{revision}", [server.model, server.revision]


def rank_pin(adapter: Server) -> tuple[str, list[str | None]]:
    key, inputs = model_pin(adapter)
    return key.replace("model:", "rank:", 1), inputs
