"""The `install` section."""

import operator
import posixpath
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from tpuctl.agent.package_names import package_name
from tpuctl.recipe.section import RecipeSection
from tpuctl.recipe.values import (
    BUCKET_PATTERN,
    LocalPath,
    Operand,
    Operands,
    Text,
    Version,
    Words,
    as_list,
    matching,
)

Method = Literal["pip", "docker", "source", "none"]
Mount = Annotated[
    Text,
    matching(
        rf"/[^:]*:/[^:]*(:[a-zA-Z,]+)?|{BUCKET_PATTERN}:(/\w[-\w.]*)+(:r[ow])?",
        "a mount, such as /data:/data:ro or gs://my-bucket:/data",
    ),
]
Size = Annotated[str, matching(r"(?i)\d+(\.\d+)?[kmgt]?i?b?", "a size, such as 10gb")]
PackageName = Annotated[
    str, matching(r"[A-Za-z0-9]([-.A-Za-z0-9_]*[A-Za-z0-9])?", "a package's name alone, such as libtpu")
]


def _requirement(text: str) -> str:
    from packaging.requirements import InvalidRequirement, Requirement

    try:
        Requirement(text)
    except InvalidRequirement:
        raise ValueError(f"{text!r} is not one requirement, such as jax==0.11.1") from None
    return text.strip()


Override = Annotated[Text, AfterValidator(_requirement)]

USED_BY: dict[str, tuple[Method, ...]] = {
    "version": ("pip", "docker"),
    "image": ("docker",),
    "python": ("pip", "source"),
    "packages": ("pip", "docker", "source"),
    "constraints": ("pip", "docker", "source"),
    "exclude": ("pip", "source"),
    "overrides": ("pip", "source"),
    "find_links": ("pip", "docker", "source"),
    "sources": ("source",),
    "shm_size": ("docker",),
    "docker_args": ("docker",),
}


class Source(RecipeSection):
    repo: Operand = Field(description="A git URL.")
    ref: Operand | None = Field(
        default=None, description="A branch, tag or commit. Default: the default branch."
    )


class Upload(RecipeSection):
    source: LocalPath = Field(alias="from", description="A local file or folder, from the recipe's folder.")
    to: Text = Field(description="Its place on the VM, from the work folder. Default: its own name.")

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


class Setup(RecipeSection):
    host: Text | None = Field(default=None, description="Run on the VM, before the install.")
    runtime: Text | None = Field(
        default=None, description="Run in the container or environment, after the install."
    )

    @field_validator("host", "runtime", mode="before")
    @classmethod
    def _lines(cls, typed: Any) -> Any:
        is_lines = isinstance(typed, list) and all(isinstance(line, str) for line in typed)
        return "\n".join(typed) if is_lines else typed


class Install(RecipeSection):
    method: Method = Field(default="pip", description="`none` uses what is on the VM's PATH.")
    version: Version | None = Field(
        default=None, description="Of vllm-tpu. Default: the one that this release pins."
    )
    image: Operand | None = Field(default=None, description="An image, in place of `version`.")
    python: Annotated[str, matching(r"3\.\d+(\.\d+)?", "a Python version, such as 3.12")] | None = Field(
        default=None, description="The environment's Python. Default: 3.12."
    )
    packages: Operands = Field(default=[], description="More requirements.")
    constraints: Operands = Field(
        default=[], description="Pins such as `jax==0.11.2`, for packages that get installed."
    )
    exclude: Annotated[list[PackageName], BeforeValidator(as_list)] = Field(
        default=[],
        description="Packages to leave out, even where another requires them.",
        exclude_if=operator.not_,
    )
    overrides: Annotated[list[Override], BeforeValidator(as_list)] = Field(
        default=[],
        description="Requirements such as `jax==0.11.1`, in place of what any package asks of that one.",
        exclude_if=operator.not_,
    )
    find_links: Operands = Field(default=[], description="More places to look for them.")
    sources: Annotated[list[Source], BeforeValidator(as_list)] = Field(
        default=[], description="Repositories to build."
    )
    shm_size: Size | None = Field(default=None, description="Shared memory. Default: 16gb.")
    mounts: Annotated[list[Mount], BeforeValidator(as_list)] = Field(
        default=[],
        description="Each is `gs://bucket[/folder]:/path[:ro]` or, for docker, `/host:/container[:ro]`.",
    )
    gcsfuse_args: Words = Field(
        default=[],
        exclude_if=operator.not_,
        description="More options for gcsfuse, for every bucket of `mounts`.",
    )
    docker_args: Words = Field(default=[], description="More arguments for `docker run`.")
    files: Annotated[list[Upload], BeforeValidator(as_list)] = Field(
        default=[], description="Files or folders to upload: `local`, `local:remote` or `{from, to}`."
    )
    setup: Setup = Field(default_factory=Setup, description="Shell scripts, as text or a list of lines.")
    check_devices: bool = Field(
        default=True, description="Stop unless JAX sees exactly the type's TPU devices."
    )

    @property
    def bucket_mounts(self) -> list[tuple[str, str, bool]]:
        """Each mounted bucket, with its folder on the VM and whether it is read-only."""
        parts = [mount.removeprefix("gs://").split(":") for mount in self.mounts if mount.startswith("gs://")]
        return [(bucket, folder, mode == ["ro"]) for bucket, folder, *mode in parts]

    @field_validator(*USED_BY)
    @classmethod
    def _fits_the_method(cls, value: Any, info: ValidationInfo) -> Any:
        methods = USED_BY[str(info.field_name)]
        method = info.data.get("method")
        if value and method and method not in methods:
            raise ValueError(f"needs method {' or '.join(methods)}, but the method is {method}")
        return value

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.method != "docker" and len(self.bucket_mounts) < len(self.mounts):
            raise ValueError(
                f"`mounts` of the VM's own folders need method docker, but the method is {self.method}"
            )
        if self.gcsfuse_args and not (self.bucket_mounts and self.gcsfuse_args[0].startswith("-")):
            raise ValueError(
                "`gcsfuse_args` has options, such as --max-conns-per-host=0, for a bucket in `mounts`"
            )
        if self.image and self.version:
            raise ValueError("image and version both choose the image; keep one")
        left_out = set(map(package_name, self.exclude))
        if both := left_out.intersection(map(package_name, [*self.packages, *self.overrides])):
            raise ValueError(f"{min(both)} is in `exclude`, and is asked for too; keep one")
        if self.method == "pip" and "vllm-tpu" in left_out and not self.packages:
            raise ValueError("with vllm-tpu in `exclude` there is nothing to install; use method none")
        if self.method == "source" and not self.sources:
            raise ValueError("method source needs `sources`, a list of {repo, ref}")
        return self
