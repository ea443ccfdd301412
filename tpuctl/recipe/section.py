"""The base of every part of a recipe."""

import difflib
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, model_validator

from tpuctl.recipe.tree import is_null


class RecipeSection(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, serialize_by_alias=True, defer_build=True)

    # Fields of the recipe format that this release cannot honour. They are refused, never ignored.
    not_built: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _empty_means_unset(cls, typed: Any) -> Any:
        if not isinstance(typed, dict):
            return typed
        known = cls.keys()
        return {key: value for key, value in typed.items() if key not in known or not is_null(value)}

    @classmethod
    def keys(cls) -> list[str]:
        return [field.alias or name for name, field in cls.model_fields.items()]

    @classmethod
    def explain_unknown(cls, key: str) -> str:
        if key in cls.not_built:
            return "is not supported in this release; remove it"
        close = difflib.get_close_matches(key.lower(), [*cls.keys(), *cls.not_built], n=1)
        if close:
            return f"is not a field; did you mean {close[0]}?"
        return f"is not a field; the fields here are {', '.join(cls.keys())}"
