"""What differs between two normalised recipes."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tpuctl.clock import span
from tpuctl.recipe.models import Recipe
from tpuctl.recipe.section import LaterField
from tpuctl.recipe.serve import name_of

_OTHER_DURATIONS = ("service.scale_down_after",)


@dataclass(frozen=True)
class Change:
    key: str  # dotted, as --set takes it
    before: Any
    after: Any

    def __str__(self) -> str:
        is_a_duration = self.key.startswith("limits.") or self.key in _OTHER_DURATIONS
        before, after = (
            span(value) if is_a_duration and type(value) is int else _show(value)
            for value in (self.before, self.after)
        )
        return f"{self.key}: {before} -> {after}"


def changes(before: dict[str, Any], after: dict[str, Any]) -> list[Change]:
    """Return the differences in the fields that this release knows."""
    several = any(len(recipe.get("serve", [])) > 1 for recipe in (before, after))
    old = dict(_leaves(_known(Recipe.mark_later_fields(before)), "", several))
    new = dict(_leaves(_known(Recipe.mark_later_fields(after)), "", several))
    return [
        Change(key, old.get(key), new.get(key))
        for key in {**old, **new}
        if json.dumps(old.get(key)) != json.dumps(new.get(key))
    ]


def _known(marked: Any) -> Any:
    """Return the value without its later fields."""
    if isinstance(marked, list):
        return [_known(item) for item in marked]
    if isinstance(marked, dict):
        return {key: _known(item) for key, item in marked.items() if not isinstance(item, LaterField)}
    return marked


def _leaves(value: Any, key: str, several: bool) -> Iterator[tuple[str, Any]]:
    if key == "serve" and several:
        value = {name_of(entry): entry for entry in value}
    elif key == "serve":
        value = next(iter(value), None)
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _leaves(item, f"{key}.{name}" if key else name, several)
    elif value is not None and value != []:
        yield key, value


def _show(value: Any) -> str:
    if value is None:
        return "(unset)"
    simple = isinstance(value, str) and value and value.isprintable()
    return value if simple else json.dumps(value)
