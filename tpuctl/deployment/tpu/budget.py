"""`limits.budget`, as the prices and the sum so far from which a VM can tell when it is spent."""

import json
import math
from collections.abc import Mapping
from datetime import UTC, datetime

from tpuctl.agent.limits import BUDGET_KEY, Budget, budget_in, seconds_in
from tpuctl.deployment.core import spending
from tpuctl.deployment.core.context import Context
from tpuctl.errors import RecipeError
from tpuctl.preflight.prices import Prices, hourly_prices
from tpuctl.recipe.models import Recipe
from tpuctl.state.record import Attempt, Record

_FAR_OFF = datetime(2200, 1, 1, tzinfo=UTC).timestamp()
_LEAST_LEFT = 0.005  # dollars. A TPU that has ended at its budget is not counted to the last cent


def as_metadata(
    context: Context, record: Record, attempt: Attempt, held: Mapping[str, str]
) -> dict[str, str]:
    """Return the budget for one TPU's or controller's metadata, if there is one. `held` is what that has."""
    if not record.budget:
        return {}
    prices = Prices(context.prices_file)
    earlier = budget_in(held)
    hourly = {
        key: price for key, price in hourly_prices(record.effective, prices).items() if price is not None
    }
    service = record.effective.service
    own = (
        prices.of_controller(service.controller.machine)
        if service
        else prices.per_hour(record.accelerator, attempt.zone, attempt.capacity)
    )
    before = _dollars(spending.charges(record, prices, context.clock.now(), without=attempt))
    known = earlier["replicas"] if earlier else {}
    budget = Budget(
        dollars=record.budget,
        before=max(before, earlier["before"] if earlier else 0),  # a teammate's record lacks earlier TPUs
        per_hour=own or 0,
        replicas={**known, **hourly} if service else {},
    )
    return {BUDGET_KEY: json.dumps(budget)}


def ends_at(metadata: Mapping[str, str], first_boot: float | None) -> datetime | None:
    """Return when the VM will delete itself for its budget."""
    budget = budget_in(metadata)
    return as_time(first_boot + seconds_in(budget)) if budget and first_boot else None


def as_time(timestamp: float) -> datetime | None:
    """Return a budget's end, or None for one that is too far off to name."""
    return datetime.fromtimestamp(int(max(timestamp, 0)), UTC) if timestamp < _FAR_OFF else None


def require_some_left(context: Context, record: Record, recipe: Recipe, is_a_change: bool) -> None:
    """Raise if the recipe's budget is spent. With `is_a_change`, only if the record has another."""
    wanted = recipe.limits.budget
    if not wanted or (is_a_change and wanted == record.budget):
        return
    spent = _dollars(spending.charges(record, Prices(context.prices_file), context.clock.now()))
    has_ended_it = record.loss and record.loss.kind == "budget" and wanted <= (record.budget or 0)
    if has_ended_it or wanted - spent < _LEAST_LEFT:
        more = math.ceil(2 * max(spent, wanted))
        raise RecipeError(
            f"{record.name} has cost about ${spent:,.2f}, so a budget of ${wanted:,.2f} is spent.",
            f"Nothing was changed. Raise it: tpuctl up {record.id} --set limits.budget={more}\n"
            f"Or end it, and the next `up` counts from zero: tpuctl down {record.id} --force",
        )


def _dollars(charges: list[spending.Charge]) -> float:
    return round(sum(one.dollars or 0 for one in charges), 4)
