"""What a run sends: its prompts, and when."""

import itertools
import random
import secrets
from dataclasses import dataclass, field

from tpuctl.client.request_form import Prompt, starting_with
from tpuctl.recipe.bench import Bench

DEFAULT_REQUESTS = 1000
# After a space, each is one token in common tokenizers, so a prompt's length needs none.
_WORDS = (
    "the of and to in is that for it as with was on be by at this have from or one had not but what all were "
    "when we there can an your which their said if do will each about how up out them then she many some so "
    "these would other into has more her two like him see time could no make than first been its who now my "
    "made over did down only way find use may water long little very after called just where most know"
)
_PROBES = (
    "The capital of France is",
    "Water boils at a temperature of",
    "def fibonacci(n):",
    "The three primary colours are",
    "Once upon a time, in a small village,",
    "Seventeen plus twenty-six equals",
    "A short definition of photosynthesis:",
    "Translate into German: Good morning, how are you?",
)


@dataclass(frozen=True)
class Point:
    """One run of a sweep."""

    settings: Bench
    rate: float | str
    input_tokens: int | None  # None with the user's own prompts
    own: list[Prompt]  # the user's own prompts
    salt: str = field(default_factory=lambda: secrets.token_hex(4))

    @property
    def requests(self) -> int:
        return self.settings.requests or len(self.own) or DEFAULT_REQUESTS

    def prompts(self, salted: bool) -> list[Prompt]:
        """Return the run's prompts, which no earlier run's prefix cache can serve unless that is wanted.

        `salted` says that the server keeps this run's cache apart, so earlier prompts may be repeated.
        """
        fresh = not self.settings.reuse_cache
        if self.input_tokens:
            chance = random.Random(self.salt if fresh and not salted else self.settings.seed)
            return [_words(chance, self.input_tokens) for _ in range(self.requests)]
        found = []
        for number in range(self.requests):
            # One tag for each pass, so that prefixes which the prompts really share stay shared.
            repeat, place = divmod(number, len(self.own))
            tag = f"[{self.salt}{repeat}]\n" if fresh and (repeat or not salted) else ""
            found.append(starting_with(tag, self.own[place]))
        return found

    def warmup_prompts(self) -> list[Prompt]:
        """Return prompts of the run's shape, since a TPU compiles for each, but with other prefixes."""
        chance = random.Random()
        own = itertools.cycle(self.own)
        return [
            _words(chance, self.input_tokens)
            if self.input_tokens
            else starting_with(f"{_words(chance, 4)}\n", next(own))
            for _ in range(self.settings.warmup)
        ]

    def arrivals(self) -> list[float]:
        """Return when each request is due: a Poisson process, stretched to the exact rate as vLLM does."""
        if isinstance(self.rate, str):
            return [0] * self.requests
        chance = random.Random(self.settings.seed)
        times = list(itertools.accumulate(chance.expovariate(1) for _ in range(self.requests)))
        return [time * self.requests / self.rate / times[-1] for time in times]


def points(settings: Bench, own: list[Prompt]) -> list[Point]:
    lengths = [None] if own else settings.input_tokens
    return [Point(settings, rate, length, own) for length in lengths for rate in settings.rates]


def variants(settings: Bench) -> list[dict[str, str]]:
    """Return each combination of the swept flags, or one empty combination if there is no sweep."""
    combinations = itertools.product(*settings.sweep.values())
    return [dict(zip(settings.sweep, values, strict=True)) for values in combinations]


def probes(settings: Bench, own: list[Prompt]) -> list[Prompt]:
    """Return the prompts whose greedy answers are saved for `bench compare`."""
    return list(dict.fromkeys(own or _PROBES))[: settings.probes]


def _words(chance: random.Random, count: int) -> str:
    return " ".join(chance.choices(_WORDS.split(), k=count))
