"""What differs between two normalised recipes."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Change:
    key: str  # dotted, as --set takes it
    before: Any
    after: Any

    def __str__(self) -> str:
        return f"{self.key}: {_show(self.before)} -> {_show(self.after)}"


def changes(before: dict[str, Any], after: dict[str, Any]) -> list[Change]:
    several = any(len(recipe.get("serve", [])) > 1 for recipe in (before, after))
    old, new = dict(_leaves(before, "", several)), dict(_leaves(after, "", several))
    return [
        Change(key, old.get(key), new.get(key))
        for key in {**old, **new}
        if json.dumps(old.get(key)) != json.dumps(new.get(key))
    ]


def _leaves(value: Any, key: str, several: bool) -> Iterator[tuple[str, Any]]:
    if key == "serve":
        value = (
            {entry["name"] or entry["model"]: entry for entry in value}
            if several
            else next(iter(value), None)
        )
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
