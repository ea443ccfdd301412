"""The `install` section."""

import posixpath
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from tpuctl.recipe.section import RecipeSection
from tpuctl.recipe.values import Operand, Operands, Text, Version, Words, as_list, matching

Method = Literal["pip", "docker", "source", "none"]
Mount = Annotated[Text, matching(r"/[^:]*:/[^:]*(:[a-zA-Z,]+)?", "a mount, such as /data:/data:ro")]
Size = Annotated[str, matching(r"(?i)\d+(\.\d+)?[kmgt]?i?b?", "a size, such as 10gb")]

_USED_BY: dict[str, tuple[Method, ...]] = {
    "version": ("pip", "docker"),
    "image": ("docker",),
    "python": ("pip", "source"),
    "packages": ("pip", "docker", "source"),
    "find_links": ("pip", "docker", "source"),
    "sources": ("source",),
    "shm_size": ("docker",),
    "mounts": ("docker",),
    "docker_args": ("docker",),
}


class Source(RecipeSection):
    repo: Operand
    ref: Operand | None = None


class Upload(RecipeSection):
    source: Text = Field(alias="from")
    to: Text

    @model_validator(mode="before")
    @classmethod
    def _short_forms(cls, typed: Any) -> Any:
        if isinstance(typed, str):
            source, _, to = typed.partition(":")
            typed = {"from": source, "to": to}
        if not isinstance(typed, dict) or not isinstance(typed.get("from"), str):
            return typed
        to = typed.get("to") or ""
        if isinstance(to, str) and (not to or to.endswith("/")):
            to += posixpath.basename(typed["from"].rstrip("/"))
        return {**typed, "to": to}

    @field_validator("source")
    @classmethod
    def _beside_the_recipe(cls, source: str, info: ValidationInfo) -> str:
        folder: Path = (info.context or {}).get("folder", Path())
        return posixpath.abspath(folder / posixpath.expanduser(source))


class Setup(RecipeSection):
    host: Text | None = None
    runtime: Text | None = None

    @field_validator("host", "runtime", mode="before")
    @classmethod
    def _lines(cls, typed: Any) -> Any:
        is_lines = isinstance(typed, list) and all(isinstance(line, str) for line in typed)
        return "\n".join(typed) if is_lines else typed


class Install(RecipeSection):
    method: Method = "pip"
    version: Version | None = None
    image: Operand | None = None
    python: Annotated[str, matching(r"3\.\d+(\.\d+)?", "a Python version, such as 3.12")] | None = None
    packages: Operands = []
    find_links: Operands = []
    sources: Annotated[list[Source], BeforeValidator(as_list)] = []
    shm_size: Size | None = None
    mounts: Annotated[list[Mount], BeforeValidator(as_list)] = []
    docker_args: Words = []
    files: Annotated[list[Upload], BeforeValidator(as_list)] = []
    setup: Setup = Field(default_factory=Setup)
    check_devices: bool = True

    @field_validator(*_USED_BY)
    @classmethod
    def _fits_the_method(cls, value: Any, info: ValidationInfo) -> Any:
        methods = _USED_BY[str(info.field_name)]
        method = info.data.get("method")
        if value and method and method not in methods:
            raise ValueError(f"needs method {' or '.join(methods)}, but the method is {method}")
        return value

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.image and self.version:
            raise ValueError("image and version both choose the image; keep one")
        if self.method == "source" and not self.sources:
            raise ValueError("method source needs `sources`, a list of {repo, ref}")
        return self
