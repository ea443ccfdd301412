"""What a TPU costs, from a dated table that the user's own prices.yaml lies over."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from tpuctl.clock import span
from tpuctl.errors import UsageError
from tpuctl.preflight.check import Check
from tpuctl.recipe import accelerators, tree
from tpuctl.recipe.models import Recipe
from tpuctl.recipe.service import CONTROLLER_DISK_GIB, Service
from tpuctl.recipe.tpu import Capacity

_SHIPPED = Path(__file__).with_name("prices.yaml")
_FORM = "Write the price of one chip for one hour, like: v6e: {us-east5: {on-demand: 2.70, date: 2026-08}}"
MONTH_HOURS = 730
_USUAL_START_SECONDS = 900
# List prices in us-central1, from public copies of Google's page. Other regions cost somewhat more.
_MACHINE_HOUR = {"e2-small": 0.0168, "e2-medium": 0.0335, "e2-standard-2": 0.067, "e2-standard-4": 0.134}
_DISK_GIB_MONTH = 0.10
_ADDRESS_HOUR = 0.005


@dataclass(frozen=True)
class Price:
    chip_hour: float
    date: str | None


class Prices:
    def __init__(self, own: Path | None = None) -> None:
        self._table = {**_read(_SHIPPED), **(_read(own) if own and own.exists() else {})}

    def of_chip(self, tpu_type: str, zone: str, capacity: str) -> Price | None:
        return self._table.get((tpu_type.partition("-")[0], accelerators.region_of(zone), capacity))

    def per_hour(self, tpu_type: str, zone: str, capacity: str) -> float | None:
        shape = accelerators.lookup(tpu_type)
        price = self.of_chip(tpu_type, zone, capacity)
        return round(price.chip_hour * shape.chips, 4) if shape and price else None

    def of_controller(self, machine: str) -> float | None:
        """Return the price for an hour of a service's controller, with its disk and address."""
        price = _MACHINE_HOUR.get(machine)
        return price and round(price + CONTROLLER_DISK_GIB * _DISK_GIB_MONTH / MONTH_HOURS + _ADDRESS_HOUR, 4)

    def estimate(self, recipe: Recipe) -> dict[str, Any]:
        """Return the `cost` of a plan. Its top-level figures are those of the first zone and capacity."""
        tpu = recipe.tpu
        lifetime = recipe.limits.lifetime
        choices = []
        for capacity, zone in itertools.product(tpu.capacity, tpu.zones):
            hourly = self.per_hour(tpu.type, zone, capacity)
            price = self.of_chip(tpu.type, zone, capacity)
            total = round(hourly * lifetime / 3600, 2) if hourly is not None and lifetime else None
            figures = {"per_hour": hourly, "for_lifetime": total, "as_of": price.date if price else None}
            choices.append({"zone": zone, "capacity": capacity, **figures})
        cost = {
            "currency": "USD",
            "lifetime": lifetime,
            "budget": recipe.limits.budget,
            **choices[0],
            "choices": choices,
        }
        return {**cost, "service": self._of_service(recipe, recipe.service)} if recipe.service else cost

    def _of_service(self, recipe: Recipe, service: Service) -> dict[str, Any]:
        """Return the controller's price, and the most that a service costs: all in the dearest place."""
        tpu = recipe.tpu
        is_all_spot = tpu.capacity == ["spot"]

        def dearest(capacities: Sequence[str]) -> float | None:
            found = [self.per_hour(tpu.type, zone, kind) for kind in capacities for zone in tpu.zones]
            return None if None in found else max(filter(None, found), default=0)

        tpus = service.replicas.max + service.surge
        # While the floor's replicas are being replaced, their successors are on-demand too.
        floor = min(service.on_demand + service.surge, tpus) if service.on_demand and is_all_spot else 0
        controller = self.of_controller(service.controller.machine)
        parts = [(controller, 1), (dearest(tpu.capacity), tpus - floor), (dearest(["on-demand"]), floor)]
        is_known = all(price is not None for price, count in parts if count)
        hourly = sum((price or 0) * count for price, count in parts) if is_known else None
        lifetime = recipe.limits.lifetime
        return {
            "controller": service.controller.machine,
            "controller_per_hour": controller,
            "controller_per_month": controller and round(controller * MONTH_HOURS, 2),
            "most_tpus": tpus,
            "most_per_hour": hourly and round(hourly, 2),
            "most_per_month": hourly and round(hourly * MONTH_HOURS, 2),
            "most_for_lifetime": hourly and lifetime and round(hourly * lifetime / 3600, 2),
        }


def price_key(tpu_type: str, zone: str, capacity: str) -> str:
    return f"{tpu_type} {capacity} in {zone}"


def hourly_prices(recipe: Recipe, prices: Prices) -> dict[str, float | None]:
    """Return the price of each TPU that the recipe may get, by `price_key`."""
    tpu = recipe.tpu
    capacities = [*tpu.capacity, *(["on-demand"] if recipe.service and recipe.service.on_demand else [])]
    places = itertools.product(tpu.zones, capacities)
    return {price_key(tpu.type, *place): prices.per_hour(tpu.type, *place) for place in places}


def check_budget(recipe: Recipe, prices: Prices) -> list[Check]:
    """Say how long `limits.budget` lasts. Without a price it could not hold."""
    if not (budget := recipe.limits.budget):
        return []
    hourly = hourly_prices(recipe, prices)
    if unknown := [key for key, price in hourly.items() if price is None]:
        message = f"limits.budget cannot hold, since the price of a {unknown[0]} is unknown."
        hint = (
            f"Choose a zone that has a price in `tpuctl types {recipe.tpu.type}`, "
            "or add this one to your prices.yaml: `tpuctl doctor` says where."
        )
        return [Check("budget", "fail", message, hint)]
    tpus = recipe.service.replicas.max if recipe.service else 1
    if not (dearest := max(filter(None, hourly.values()), default=0) * tpus):
        return []
    seconds = budget * 3600 / dearest
    at_least = "at least " if recipe.service or len(set(hourly.values())) > 1 else ""
    message = f"limits.budget, ${budget:,.2f}, lasts for {at_least}{span(seconds)}."
    if seconds < _USUAL_START_SECONDS:
        return [Check("budget", "warning", message, "The server may not be ready by then.")]
    return [Check("budget", "pass", message)]


def describe(cost: dict[str, Any]) -> Check:
    lines = []
    for choice in cost["choices"]:
        where = f"{choice['capacity']} in {choice['zone']}"
        if choice["per_hour"] is None:
            lines.append(f"The price is unknown for {where}.")
            continue
        total = f"${choice['per_hour'] * 24:,.2f} a day, with no lifetime set"
        if cost["lifetime"] and choice["for_lifetime"] <= (cost["budget"] or math.inf):
            total = f"${choice['for_lifetime']:,.2f} for {span(cost['lifetime'])}"
        elif cost["budget"]:
            total = f"until ${cost['budget']:,.2f} is spent"
        dated = f" (price of {choice['as_of']})" if choice["as_of"] else ""
        lines.append(f"${choice['per_hour']:,.2f} an hour, {total}: {where}{dated}.")
    if service := cost.get("service"):
        lines = ["For each replica:", *lines, *_describe_service(service, cost["lifetime"])]
    if all(choice["per_hour"] is not None for choice in cost["choices"]):
        return Check("cost", "pass", "\n".join(lines))
    return Check(
        "cost", "warning", "\n".join(lines), "Add it to your prices.yaml; `tpuctl doctor` says where."
    )


def _describe_service(cost: dict[str, Any], lifetime: int | None) -> list[str]:
    controller = f"The controller ({cost['controller']}, with its disk and address)"
    if cost["controller_per_month"] is None:
        return [f"{controller} has no known price, so the most that the service can cost is unknown."]
    lines = [f"{controller}: about ${cost['controller_per_month']:,.0f} a month, also with no replica."]
    tpus = f"{cost['most_tpus']} TPUs (max and surge) and the controller"
    if cost["most_per_hour"] is None:
        return [*lines, f"At most {tpus} bill at once."]
    total = (
        f"${cost['most_for_lifetime']:,.2f} for {span(lifetime)}"
        if lifetime
        else f"${cost['most_per_month']:,.0f} a month"
    )
    return [
        *lines,
        f"At most ${cost['most_per_hour']:,.2f} an hour, {total}: {tpus}, without network traffic.",
    ]


def _read(path: Path) -> dict[tuple[str, str, str], Price]:
    table = {}
    typed = tree.parse(tree.read_text(path), str(path)) or tree.Section()
    for generation, regions, origin in _entries(typed, f"{path}:1"):
        for region, row, row_origin in _entries(regions, origin):
            for capacity, text, place in _entries(row, row_origin):
                if capacity in ("date", "spot-date"):
                    continue
                amount = tree.as_json(tree.Bare(str(text).removeprefix("$")))
                if capacity not in get_args(Capacity) or type(amount) not in (int, float) or amount < 0:
                    raise UsageError(
                        f"{place}: `{capacity}: {text}` is not a kind of capacity and its price.", _FORM
                    )
                if not region[-1:].isdigit():
                    raise UsageError(f"{row_origin}: {region} is not a region, such as us-east5.", _FORM)
                key = ("v5litepod" if generation == "v5e" else generation, region, capacity)
                date = row.get(f"{capacity}-date", row.get("date"))
                table[key] = Price(amount, date and str(date))
    return table


def _entries(section: Any, origin: str) -> list[tuple[str, Any, str]]:
    if not isinstance(section, tree.Section):
        raise UsageError(f"{origin}: this must be a mapping.", _FORM)
    if section.problems:
        raise UsageError(section.problems[0], _FORM)
    return [(key, value, section.origins[key]) for key, value in section.items()]
