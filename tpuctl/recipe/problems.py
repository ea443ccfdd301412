"""Validation errors as lines that name the file, the line and the fix."""

import re
from collections.abc import Sequence
from typing import Any

from pydantic_core import ErrorDetails

from tpuctl import masking
from tpuctl.errors import RecipeError
from tpuctl.recipe.leaks import Leaks
from tpuctl.recipe.models import Recipe
from tpuctl.recipe.section import RecipeSection
from tpuctl.recipe.values import NOT_INTERPOLATED, leftover_variable

Problem = tuple[Sequence[int | str], str]  # its place in the recipe, and what is wrong
_MOST_SHOWN = 50
_LEAK = "holds a token or a password; export it in your shell, and list its name under `secrets`"
_PLAIN = {
    "missing": "is required",
    "string_type": "must be text, not a list or a mapping",
    "string_too_short": "must not be empty",
    "string_pattern_mismatch": "must be the name of a variable, such as HF_TOKEN",
    "int_parsing": "must be a whole number",
    "int_type": "must be a whole number",
    "float_parsing": "must be a number",
    "bool_parsing": "must be true or false",
    "bool_type": "must be true or false",
    "model_type": "must be a mapping of fields",
    "dict_type": "must be a mapping",
    "list_type": "must be a list",
}


def explain(
    errors: Sequence[ErrorDetails], typed: dict[str, Any], source: str, more: Sequence[Problem] = ()
) -> RecipeError:
    found = [(problem["loc"], text) for problem in errors for text in _text(problem).split("\n")]
    lines = found_outside_validation(typed, source) + [
        _line(typed, source, *problem) for problem in [*found, *more]
    ]
    message = lines[0] if len(lines) == 1 else "\n  ".join([f"{len(lines)} problems:", *lines[:_MOST_SHOWN]])
    return RecipeError(masking.masked(message), "`tpuctl schema` lists every field, with what it takes.")


def found_outside_validation(typed: dict[str, Any], source: str) -> list[str]:
    leaks = [_line(typed, source, place, _LEAK) for place in Leaks(typed).places_in(typed)]
    return [*getattr(typed, "problems", []), *leaks]


def _line(typed: dict[str, Any], source: str, location: Sequence[int | str], text: str) -> str:
    flag = re.search(r"--([\w.-]*\w)", text) if location and location[-1] == "args" else None
    return (
        f"{_origin(typed, [*location, flag[1]] if flag else location) or source}: {_dotted(location)} {text}"
    )


def _dotted(location: Sequence[int | str]) -> str:
    return ".".join(str(part) for part in location if isinstance(part, str)) + ":"


def _text(problem: ErrorDetails) -> str:
    kind = problem["type"]
    location = problem["loc"]
    if kind == "extra_forbidden":
        text = _section_at(location[:-1]).explain_unknown(str(location[-1]))
        is_like_a_flag = len(location) == 1 and "-" in str(location[0]) and "the fields here" in text
        return f"is not a field; vLLM's flags go under serve.args.{location[0]}" if is_like_a_flag else text
    if kind != "string_pattern_mismatch" and (variable := leftover_variable(problem["input"], deep=False)):
        return f"{variable} {NOT_INTERPOLATED}"
    if kind == "literal_error":
        return f"{problem['input']!r} is not a choice in this release; use {problem['ctx']['expected']}"
    return _PLAIN.get(kind) or problem["msg"].removeprefix("Value error, ").removeprefix("Input ")


def _origin(typed: Any, location: Sequence[int | str]) -> str | None:
    origin = None
    for part in location:
        parts = range(len(typed)) if isinstance(typed, list) else typed
        if isinstance(parts, dict | range) and part in parts:
            origin = getattr(typed, "origins", {}).get(part, origin)
            typed = typed[part]
    return origin


def _section_at(location: Sequence[int | str]) -> type[RecipeSection]:
    section: type[RecipeSection] = Recipe
    for part in location:
        if isinstance(part, str):
            section = section.section_at(part) or section
    return section
