"""`types`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from tpuctl import paths
from tpuctl.cli.session import Session, with_session
from tpuctl.display.text import table
from tpuctl.errors import UsageError

if TYPE_CHECKING:
    from tpuctl.preflight.prices import Prices
    from tpuctl.recipe.accelerators import Accelerator

_CAPACITIES = ("on-demand", "spot", "flex-start")
_KEY = "Dollars an hour for the whole TPU, at list prices. - is unknown."


@with_session
def list_types(
    session: Session,
    name: Annotated[
        str | None, typer.Argument(metavar="[TYPE]", help="Show this one zone by zone, or only a generation.")
    ] = None,
) -> None:
    """List the TPU types, with their HBM, zones and dated prices."""
    from tpuctl.preflight.prices import Prices
    from tpuctl.recipe import accelerators

    session.nothing_bills_yet = True
    shapes = sorted(
        [
            accelerators.Accelerator("v4", 8),
            accelerators.Accelerator("tpu7x", 2),
            *accelerators.for_serving(),
        ],
        key=lambda one: (one.generation == "tpu7x", one.generation, one.size),
    )
    generation = {"v5e": "v5litepod"}.get(str(name).lower(), str(name).lower())
    if of_it := [shape for shape in shapes if shape.generation == generation]:
        shapes = of_it
        name = None
    if name:
        try:
            shape = accelerators.lookup(accelerators.normalise_type(name))
        except ValueError as error:
            raise UsageError(f"{error}.", "`tpuctl types` lists them.") from None
        if not shape:
            raise UsageError(f"tpuctl does not know {name}.", "`tpuctl types` lists those that it does.")
        shapes = [shape]
    prices = Prices(paths.prices_file())
    types = [_describe(shape, prices) for shape in shapes]
    session.result({"types": types, "currency": "USD"}, _by_zone(types[0]) if name else _overview(types))


def _describe(shape: "Accelerator", prices: "Prices") -> dict[str, Any]:
    from tpuctl.recipe.accelerators import zones_for

    return {
        "type": shape.name,
        "chips": shape.chips,
        "hosts": shape.hosts,
        "hbm_gib": shape.devices * shape.family.nominal_hbm_gib,
        "zones": list(shape.family.zones),
        "prices": [
            {
                "zone": zone,
                "capacity": capacity,
                "per_hour": prices.per_hour(shape.name, zone, capacity),
                "as_of": price.date,
            }
            for capacity in _CAPACITIES
            for zone in zones_for(shape.name, capacity)
            if (price := prices.of_chip(shape.name, zone, capacity))
        ],
    }


def _lowest(prices: list[dict[str, Any]]) -> list[str]:
    """Return the lowest price of each kind of capacity, with its date."""
    cells = []
    for capacity in _CAPACITIES:
        best = min(
            (one for one in prices if one["capacity"] == capacity),
            key=lambda one: one["per_hour"],
            default=None,
        )
        cells.append(f"{best['per_hour']:5.2f} {best['as_of'] or ''}" if best else "    -")
    return cells


def _overview(types: list[dict[str, Any]]) -> str:
    import textwrap

    rows = [["TYPE", "CHIPS", "HBM GIB", *map(str.upper, _CAPACITIES)]]
    rows += [[one["type"], str(one["chips"]), str(one["hbm_gib"]), *_lowest(one["prices"])] for one in types]
    zones = {one["type"].partition("-")[0]: ", ".join(one["zones"]) for one in types}
    places = [
        textwrap.fill(f"{name}: {listed}", 78, subsequent_indent="  ", break_on_hyphens=False)
        for name, listed in zones.items()
    ]
    key = f"{_KEY}\nEach is the cheapest zone's; `tpuctl types TYPE` shows all. v5litepod is v5e."
    return "\n\n".join([f"{table(rows)}\n{key}", "\n".join(places)])


def _by_zone(described: dict[str, Any]) -> str:
    rows = [["ZONE", *map(str.upper, _CAPACITIES)]]
    rows += [
        [zone, *_lowest([one for one in described["prices"] if one["zone"] == zone])]
        for zone in described["zones"]
    ]
    head = "{type}: chips {chips}, hosts {hosts}, HBM {hbm_gib} GiB".format(**described)
    return f"{head}\n\n{table(rows)}\n{_KEY}"
