"""A simulated month of a service: the real loop and policy, over modelled TPUs and traffic."""

import math
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from benchmarks.measuring import Figure
from tests.support.services import ZONES, recipe_of
from tests.support.simulated_service import SimulatedService
from tpuctl.preflight.prices import Prices
from tpuctl.service.placing import Place

_HOUR = 3600
_DAY = 24 * _HOUR
_DAYS = 30
_STEP = 30  # which is also how long an answer takes
_TYPE = "v6e-1"
_AIMED_AT = 48  # requests under way for each replica
_SLOTS = 64  # that a replica has. Requests beyond them count as not served
_PEAK_REPLICAS = 8
_SPOT_LIFE = 12 * _HOUR  # on average
_STOCKOUT = 4 * _HOUR  # in which a zone takes back all its spot TPUs and gives none, every 5 days on average


def figures() -> Iterator[Figure]:
    always_on = _PEAK_REPLICAS * _price("on-demand", ZONES[0]) * _DAYS * 24
    for name, capacity, floor in (("spot", ["spot"], 0), ("spot with cover", ["spot", "on-demand"], 1)):
        dollars, served, preemptions = _simulate(capacity, floor)
        detail = f"${dollars:,.0f} against ${always_on:,.0f} always on"
        yield Figure(f"A simulated month on {name}, cost", dollars / always_on, "x", detail=detail)
        work = f"A simulated month on {name}, requests served"
        yield Figure(work, served * 100, " %", detail=f"through {preemptions} preemptions")


def _price(capacity: str, zone: str) -> float:
    price = Prices().per_hour(_TYPE, zone, capacity)
    assert price
    return price


def _load(seconds: float, chance: random.Random) -> int:
    """Return the requests under way: a tenth of the peak at night, half as many at weekends, with noise."""
    daily = 0.55 - 0.45 * math.cos(2 * math.pi * seconds / _DAY)
    weekly = 0.5 if seconds // _DAY % 7 >= 5 else 1
    mean = _PEAK_REPLICAS * _AIMED_AT * daily * weekly
    return max(round(chance.gauss(mean, math.sqrt(mean))), 0)


def _simulate(capacity: list[str], floor: int) -> tuple[float, float, int]:
    """Return the dollars, the share of requests served and the number of preemptions."""
    traffic, stock, fate = (random.Random(seed) for seed in range(3))
    rules = {"replicas": f"1-{_PEAK_REPLICAS}", "concurrency": _AIMED_AT, "on_demand": floor}
    dollars = (Prices().of_controller("e2-medium") or 0) * _DAYS * 24
    asked = served = preemptions = 0
    empty_until = dict.fromkeys(ZONES, 0)
    with tempfile.TemporaryDirectory() as folder, mock.patch("os.fsync"):
        recipe = recipe_of(rules, {"type": _TYPE, "capacity": capacity})
        service = SimulatedService(Path(folder), recipe, step=_STEP, grant_seconds=180, start_seconds=540)
        prices = {Place(zone, kind): _price(kind, zone) for zone in ZONES for kind in capacity}
        service.run(_HOUR)
        for seconds in range(0, _DAYS * _DAY, _STEP):
            for zone in ZONES:
                if stock.random() < _STEP / (5 * _DAY):
                    empty_until[zone] = seconds + _STOCKOUT
            service.out_of_stock = {Place(zone, "spot") for zone in ZONES if seconds < empty_until[zone]}
            service.load = _load(seconds, traffic)
            service.run(_STEP)
            ready = service.ready
            answering = min(service.load, _SLOTS * len(ready))
            for tpu in [tpu for tpu in service.tpus.values() if tpu.bills]:
                dollars += prices[tpu.place] * _STEP / _HOUR
                is_unlucky = tpu.place in service.out_of_stock or fate.random() < _STEP / _SPOT_LIFE
                if tpu.place.capacity == "spot" and is_unlucky:
                    tpu.is_preempted = True
                    preemptions += 1
            asked += service.load
            served += (
                answering * len(service.ready) // max(len(ready), 1)
            )  # a preempted one's answers are cut
    return dollars, served / asked, preemptions
