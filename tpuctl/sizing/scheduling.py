"""The steady state of vLLM's scheduler: which steps it takes under a load, and so how fast it is. Pure."""

import math
from typing import Literal, NamedTuple

from tpuctl.preflight import memory
from tpuctl.preflight.model_config import Fields
from tpuctl.sizing.constants import Constants
from tpuctl.sizing.steps import AS_FITTED, Engine, Load, Slowness, Steps

SEQUENCES = "max-num-seqs"
BATCHED_TOKENS = "max-num-batched-tokens"
_USUAL_SEQUENCES = 256
_USUAL_BATCHED_TOKENS = 2048
_SMALLEST_STEP = 16
_MEAN_PADDING = 4 / 3  # of steps whose sizes vary between two powers of two
_HALVINGS = 14
Bound = Literal["compute", "memory bandwidth", "KV cache"]


class Speed(NamedTuple):
    under_way: float  # requests, in the whole server
    rate: float  # requests a second
    tpot: float  # seconds
    bound: Bound
    decoding: float  # sequences in a step of one rank
    plain_step: float  # the seconds of a step without a prompt
    mixed_step: float  # and with one
    mixed_share: float  # of all steps


class Prefill(NamedTuple):
    seconds: float  # of one prompt's own steps
    packed: float  # by which it delays those behind it
    busy: float  # the share of the time in which a new prompt has to wait


class Server:
    """All of one TPU's data-parallel ranks, which share its requests evenly."""

    def __init__(self, engine: Engine, load: Load, constants: Constants) -> None:
        flags = Fields(engine.args)
        self.load = load
        self._steps = Steps(engine, load, constants)
        self._copies = memory.degree(engine.args, "data")
        self._ranks = engine.attention_ranks
        self._budget = (flags.number(BATCHED_TOKENS) or _USUAL_BATCHED_TOKENS) * self._ranks
        slots = min((flags.number(SEQUENCES) or _USUAL_SEQUENCES) * self._ranks, self._budget)
        cached = max(engine.cache_tokens / (load.input_tokens + load.output_tokens / 2), 1)
        self._fills_the_cache = cached < slots
        self.room = min(slots, cached) * self._copies  # requests that can run at once

    def with_clients(self, clients: float, slowness: Slowness = AS_FITTED) -> Speed:
        """Return the speed with this many requests under way. Those beyond its room wait."""
        prompt, answer = self.load
        admitted = min(max(clients, 1), self.room)
        copies = min(self._copies, admitted)
        running = admitted / copies
        chunks = math.ceil(prompt / self._room_for_prompts(running * (answer > 1)))
        finishing = min(running / (chunks + answer - 1), self._budget / (prompt + answer - 1))  # in each step
        decoding = finishing * (answer - 1)
        alone = self._steps.time(decoding, 0, self._padded(decoding))
        mixed = self._mixed_steps(decoding, finishing)
        times = [(share, self._steps.time(decoding, tokens, padded)) for share, tokens, padded in mixed]
        times.append((max(1 - sum(share for share, _ in times), 0), alone))
        compute = sum(share * time.compute for share, time in times)
        reading = sum(share * time.memory for share, time in times)
        prefilling = max(sum(share * sum(time) for share, time in times) - sum(alone), 0)
        step = sum(alone) * slowness.decoding + prefilling * slowness.prefilling
        bound: Bound = "compute" if compute > reading else "memory bandwidth"
        if self._fills_the_cache and clients >= self.room and finishing * chunks < 1:
            bound = "KV cache"
        plain = sum(alone) * slowness.decoding
        share = sum(share for share, _, _ in mixed)
        rate = copies * finishing / step
        if clients < 1:  # it is idle for some of the time
            rate = rate * clients / admitted
        return Speed(clients, rate, step, bound, decoding, plain, plain + (step - plain) / share, share)

    def at_rate(self, rate: float, slowness: Slowness = AS_FITTED) -> Speed:
        """Return the speed at this rate of requests or, if the server cannot keep up, when it is full."""
        full = self.with_clients(self.room, slowness)
        if full.rate <= rate:
            return full
        alone = self.with_clients(1, slowness)
        if alone.rate >= rate:
            return self.with_clients(rate / alone.rate, slowness)
        low = 1.0
        found = full
        for _ in range(_HALVINGS):
            speed = self.with_clients(math.sqrt(low * found.under_way), slowness)
            low, found = (low, speed) if speed.rate >= rate else (speed.under_way, found)
        return found._replace(rate=rate)

    def prefill(self, speed: Speed, slowness: Slowness) -> Prefill:
        room = self._room_for_prompts(speed.decoding)
        plain = speed.plain_step / slowness.decoding
        full = sum(self._steps.time(speed.decoding, room * self._ranks, self._padded(self._budget)))
        packed = (
            self.load.input_tokens / room * (speed.plain_step + max(full - plain, 0) * slowness.prefilling)
        )
        own = math.ceil(self.load.input_tokens / room) * speed.mixed_step
        return Prefill(own, packed, speed.rate * packed / self._copies / self._ranks)

    def _room_for_prompts(self, decoding: float) -> float:
        return max((self._budget - decoding) / self._ranks, self._budget / self._ranks / 8)

    def _mixed_steps(self, decoding: float, finishing: float) -> list[tuple[float, float, float]]:
        """Return each kind of step that has prompt tokens: its share of all, those tokens, and its size."""
        prompt = self.load.input_tokens
        room = self._room_for_prompts(decoding)
        whole, rest = divmod(prompt, room)
        if finishing * math.ceil(prompt / room) > 1:  # prompts follow each other closely, and share steps
            tokens = finishing * prompt
            return [(1, tokens, min((tokens + decoding) * _MEAN_PADDING, self._padded(self._budget)))]
        kinds = [(finishing * whole, room), (finishing * bool(rest), rest)]
        return [
            (share, tokens, self._padded(decoding + tokens * self._ranks)) for share, tokens in kinds if share
        ]

    def _padded(self, tokens: float) -> float:
        """Return a step's size. Every rank of attention is padded to the same power of two."""
        of_a_rank = max(tokens / self._ranks, _SMALLEST_STEP)
        return float(self._ranks * 2 ** math.ceil(math.log2(of_a_rank) - 1e-9))
