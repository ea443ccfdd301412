"""One entry of the `serve` section."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, model_validator

from tpuctl.recipe.section import RecipeSection
from tpuctl.recipe.server_args import Args, normalise_args
from tpuctl.recipe.tree import is_null
from tpuctl.recipe.values import Model, Operand, Port, Words

# Flags that are fields of the recipe, since tpuctl itself must know their values.
_ADOPTED = {"port": "port", "revision": "revision", "served-model-name": "name", "model": "model"}
_LOOPBACK = "the server listens on the VM's loopback only, and the tunnel reaches it; remove the flag"
_REFUSED = {
    "host": _LOOPBACK,
    "uds": _LOOPBACK,
    "ssl-keyfile": _LOOPBACK,
    "ssl-certfile": _LOOPBACK,
    "hf-token": "a token must not be on a command line; list HF_TOKEN under `secrets`",
    "api-key": "a key must not be on a command line; list VLLM_API_KEY under `secrets`",
    "download-dir": "tpuctl downloads the weights itself; remove the flag",
    **{flag: f"set serve.{field} instead" for flag, field in _ADOPTED.items()},
}
_COUNTS = ("tensor-parallel-size", "pipeline-parallel-size", "data-parallel-size")


def _check_flags(args: Args) -> Args:
    problems = []
    for name, value in args.items():
        # vLLM takes any unique prefix of a flag for the flag.
        meant = [flag for flag in _REFUSED if flag.startswith(name.partition(".")[0])]
        if meant:
            problems.append(f"--{name}: {_REFUSED[meant[0]]}")
        elif name in _COUNTS and (type(value) is not int or value < 1):
            problems.append(f"--{name} must be a whole number, 1 or more")
    if problems:
        raise ValueError("; ".join(problems))
    return args


class Server(RecipeSection):
    not_built = ("chips", "command", "health")

    model: Model
    name: Operand | None = None
    revision: Operand | None = None
    port: Port = 8000
    launcher: Words = []
    engine: Literal["vllm"] = "vllm"
    args: Annotated[Args, BeforeValidator(normalise_args), AfterValidator(_check_flags)] = {}

    @property
    def served_name(self) -> str:
        return self.name or self.model

    @property
    def from_hub(self) -> bool:
        return not self.model.startswith("/")

    @model_validator(mode="after")
    def _revision_needs_the_hub(self) -> "Server":
        if self.revision and not self.from_hub:
            raise ValueError("a model given as a path has no revision; remove `revision`")
        return self


def adopt_flags(server: dict[str, Any]) -> None:
    """Move flags that tpuctl owns to their fields. One that disagrees stays, and is refused later."""
    args = server["args"]
    if args.get("host") in ("127.0.0.1", "localhost"):
        del args["host"]
    for flag, field in _ADOPTED.items():
        if type(args.get(flag)) in (str, int, float):
            value = str(args[flag])
            if is_null(server.get(field)) or str(server[field]) == value:
                server[field] = value
                del args[flag]
