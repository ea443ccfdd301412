"""TPUs whose true speeds a search cannot see, and whose bill it cannot argue with.

A world's truth has the estimate's form, with other constants for each generation, a factor of its own for
each layout and each flag, layouts that do not start, and noise on every run.
"""

import functools
import math
import random
from dataclasses import dataclass
from datetime import UTC, datetime

from tests.support.cloud import FakeClock
from tpuctl.app import size
from tpuctl.bench.result import Result, Run
from tpuctl.errors import PreemptedError, ServerError
from tpuctl.recipe.bench import Bench
from tpuctl.recipe.loader import Overrides, from_text
from tpuctl.sizing import latency
from tpuctl.sizing.constants import Constants, fitted
from tpuctl.sizing.journal import Journal
from tpuctl.sizing.scheduling import BATCHED_TOKENS, SEQUENCES, Server
from tpuctl.sizing.search import Search, most_starts
from tpuctl.sizing.shapes import listed_facts
from tpuctl.sizing.steps import Slowness

QUESTIONS = [
    ("meta-llama/Llama-3.1-8B-Instruct", 20, 1024, 256, {"p95_ttft": "500ms"}),
    ("Qwen/Qwen3-4B", 150, 512, 128, {"p99_ttft": "300ms", "p95_tpot": "30ms"}),
    ("Qwen/Qwen3-32B", 12, 2048, 512, {"p95_ttft": "2s", "p95_tpot": "60ms"}),
    ("meta-llama/Llama-3.3-70B-Instruct", 15, 1024, 256, {"p95_e2el": "25s"}),
    ("Qwen/Qwen2-7B-Instruct", 60, 256, 512, {"p95_tpot": "20ms"}),
]


class Killed(BaseException):
    pass


@functools.cache
def sized_for(number):
    model, rate, prompt, answer, targets = QUESTIONS[number]
    workload = Bench.model_validate({"input_tokens": prompt, "output_tokens": answer, "targets": targets})
    base = from_text(f"{{name: demo, tpu: {{type: v6e-1}}, serve: {{model: {model}}}}}")
    question = size.Question(base, workload, True, rate, [], Overrides())
    return size.rank(question, listed_facts(model), [])


@dataclass
class Tpu:
    per_hour: float
    granted_at: float
    ends_at: float  # by its lifetime or a preemption, or when it is deleted
    deleting_seconds: float


class SimulatedTpus:
    def __init__(self, seed, preempts=True):
        self.sized = sized_for(seed % len(QUESTIONS))
        self.clock = FakeClock()
        self.seed = seed
        self.tpus = {}
        self.starts = 0
        self.runs = []  # that have ended: the candidate, and the settings
        self.calls_left = math.inf  # until the search's process is killed
        self.stored = Journal(question="").model_dump_json()
        self._preempts = preempts
        self._chance = random.Random(seed)
        self._start_seconds = self._chance.uniform(400, 1700)

    @property
    def bill(self):
        """With every TPU that is still there left to end itself."""
        return (
            sum(
                one.per_hour * (one.ends_at + one.deleting_seconds - one.granted_at)
                for one in self.tpus.values()
            )
            / 3600
        )

    def search(self, budget):
        """Run a search in a new process, from what is on its disk."""
        journal = Journal.model_validate_json(self.stored)

        def save():
            self._effect()
            self.stored = journal.model_dump_json()

        layouts = self.sized.layouts
        search = Search(
            layouts,
            journal,
            self,
            budget=budget,
            starts=most_starts(layouts),
            clock=self.clock,
            save=save,
            say=lambda _: None,
        )
        search.run()
        return search

    def true_rate(self, candidate):
        if self._own(candidate.layout).random() < 0.1:
            return None
        generation = candidate.engine.generation
        chance = self._own(generation)
        constants = Constants(*(value * chance.lognormvariate(0, 0.3) for value in fitted().constants))
        parts = {
            "all": 0.3,
            generation: 0.2,
            (generation, candidate.flags["tensor-parallel-size"]): 0.15,
            candidate.layout: 0.1,
            (SEQUENCES, candidate.flags[SEQUENCES]): 0.04,
            (BATCHED_TOKENS, candidate.flags[BATCHED_TOKENS]): 0.04,
        }
        slower = math.prod(
            self._own("slower", part).lognormvariate(0, spread) for part, spread in parts.items()
        )
        server = Server(candidate.engine, candidate.goal.load, constants)
        return latency.highest_rate(server, candidate.goal.targets, Slowness(slower, slower))

    def true_cost(self, candidate):
        return candidate.dollars_a_month(self.true_rate(candidate) or 0)

    def cheapest(self):
        return min(self.true_cost(one) for layout in self.sized.layouts for one in layout)

    def _own(self, *part):
        return random.Random(f"{self.seed} {part}")

    def _effect(self):
        self.calls_left -= 1
        if self.calls_left < 0:
            raise Killed

    def _wait(self, seconds):
        self.clock.seconds = min(self.clock.seconds + seconds, max(self._tpu.ends_at, self.clock.seconds))
        if self.clock.seconds >= self._tpu.ends_at:
            raise PreemptedError("It has ended.")

    # What the search calls

    def serve(self, lease, candidate):
        self._effect()
        if lease.name not in self.tpus:
            self.clock.seconds += self._chance.uniform(60, 600)
            life = self._chance.expovariate(1 / 36_000) if self._preempts else math.inf
            now = self.clock.seconds
            self.tpus[lease.name] = Tpu(
                lease.per_hour, now, now + min(lease.lifetime, life), self._chance.uniform(30, 240)
            )
        self._tpu = self.tpus[lease.name]
        self._serving = candidate
        self.starts += 1
        self._wait(self._start_seconds * self._chance.uniform(0.8, 1.25))
        if self.true_rate(candidate) is None:
            raise ServerError("It ran out of memory.")
        return self.sized.choices.base.bench, {}

    def measure(self, settings, so_far):
        self._effect()
        (rate,) = settings.rates
        true_rate = self.true_rate(self._serving)
        ceiling = max(true_rate * 1.3, self._serving.server.with_clients(64).rate / 2)
        self._wait(20 + settings.requests / min(float(rate), ceiling))
        self.runs.append((self._serving, settings))
        is_met = float(rate) <= true_rate * self._chance.lognormvariate(0, 0.02)
        run = Run(
            input_tokens=1,
            output_tokens=1,
            rate=rate,
            figures={"request_throughput": min(float(rate), ceiling), "mean_e2el_ms": 5000},
            missed_targets=[] if is_met else ["a target is missed"],
        )
        runs = [*(so_far.runs if so_far else []), run]
        return Result(
            label="", created_at=datetime.now(UTC), sandbox=False, source="vm", settings={}, runs=runs
        )

    def age(self, lease):
        tpu = self.tpus.get(lease.name)
        return self.clock.seconds - tpu.granted_at if tpu and self.clock.seconds < tpu.ends_at else None

    def end(self, lease):
        self._effect()
        if not (tpu := self.tpus.get(lease.name)):
            return 0
        tpu.ends_at = min(tpu.ends_at, self.clock.seconds)
        self.clock.seconds = max(self.clock.seconds, tpu.ends_at + tpu.deleting_seconds)
        return tpu.ends_at + tpu.deleting_seconds - tpu.granted_at
