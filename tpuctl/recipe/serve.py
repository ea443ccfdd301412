"""One entry of the `serve` section."""

import operator
import re
from typing import Annotated, Any
from urllib.parse import unquote

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, model_validator

from tpuctl.recipe.engine_kinds import ENGINE_KINDS, EngineKind
from tpuctl.recipe.section import RecipeSection
from tpuctl.recipe.server_args import Args, lora_adapters, normalise_args
from tpuctl.recipe.tree import is_null
from tpuctl.recipe.values import (
    HUB_URL,
    LOCAL,
    NOT_INTERPOLATED,
    Model,
    Operand,
    Port,
    Text,
    VmFolder,
    Words,
    leftover_variable,
    matching,
    model_source,
    name_of_source,
)

# Flags that are fields of the recipe, since tpuctl itself must know their values.
_ADOPTED = {
    "port": "port",
    "revision": "revision",
    "served-model-name": "name",
    "model": "model",
    "download-dir": "download_dir",
}
_LOOPBACK = "the server listens on the VM's loopback only, and the tunnel reaches it; remove the flag"
_REFUSED = {
    "host": _LOOPBACK,
    "uds": _LOOPBACK,
    "ssl-keyfile": _LOOPBACK,
    "ssl-certfile": _LOOPBACK,
    "hf-token": "a token must not be on a command line; list HF_TOKEN under `secrets`",
    "api-key": "a key must not be on a command line; list VLLM_API_KEY under `secrets`",
    **{flag: f"set serve.{field} instead" for flag, field in _ADOPTED.items()},
}
_TPU_SERVER_FLAGS = {
    "dtype": "bfloat16|float16|float32",
    "warmup": "True|False",
    "mode": "single|multi",
    "batch-size": r"[1-9]\d*",
    "batch-timeout": r"\d*\.?\d+",
}
_COUNTS = ("tensor-parallel-size", "pipeline-parallel-size", "data-parallel-size")


def _check_flags(args: Args, info: ValidationInfo) -> Args:
    problems = []
    is_vllm = info.data.get("engine") == "vllm"
    for name, value in args.items():
        # vLLM takes any unique prefix of a flag for the flag.
        meant = [
            flag for flag in _REFUSED if flag.startswith(name.partition(".")[0]) and (is_vllm or flag == name)
        ]
        if variable := leftover_variable(value):
            problems.append(f"--{name}: {variable} {NOT_INTERPOLATED}")
        elif meant:
            problems.append(f"--{name}: {_REFUSED[meant[0]]}")
        elif name in _COUNTS and (type(value) is not int or value < 1):
            problems.append(f"--{name} must be a whole number, 1 or more")
    if problems:
        raise ValueError("\n".join(problems))
    return args


def _known_engine(name: str) -> str:
    if name not in ENGINE_KINDS:
        raise ValueError(f"{name!r} is not an engine; use {', '.join(ENGINE_KINDS)}")
    return name


def _power_of_two(chips: int) -> int:
    if chips not in (1, 2, 4, 8):
        raise ValueError("a server takes 1, 2, 4 or 8 chips")
    return chips


def _split_revision(source: str) -> tuple[str, str | None]:
    """Split `org/adapter@v2`, or a Hub URL, into the repository and its revision."""
    if url := HUB_URL.fullmatch(source):
        return url[1], url[2] and unquote(url[2])
    found = re.fullmatch(r"(\w[\w./-]*)@(\w[\w./-]*)", source, re.ASCII)
    return (found[1], found[2]) if found else (source, None)


def _adapter_source(text: str, info: ValidationInfo) -> str:
    source, revision = _split_revision(text)
    return model_source(source, info) + (f"@{revision}" if revision else "")


def _check_adapter_names(adapters: dict[str, str]) -> dict[str, str]:
    for name in adapters:
        # vLLM reads a pair that has a comma, or a second equals sign, as something else.
        if not re.fullmatch(r"\w[-\w./:@+]{0,199}", name):
            raise ValueError(f"{name!r} cannot name an adapter; use letters, digits and - _ . / : @ +")
    return adapters


class Server(RecipeSection):
    model: Model = Field(
        description="A Hub id or URL, a folder here (`./`, `../` or `~/`), a `gs://` folder, "
        "or an absolute path on the VM. `command` may have none."
    )
    name: Operand | None = Field(
        default=None, description="The served name. Default: `model`, or the name of a folder here."
    )
    adapters: Annotated[
        dict[str, Annotated[Text, AfterValidator(_adapter_source)]], AfterValidator(_check_adapter_names)
    ] = Field(
        default={},
        exclude_if=operator.not_,
        description="LoRA adapters by served name, each written as a `model` is. "
        "A Hub id may end in `@REVISION`.",
    )
    revision: Operand | None = Field(
        default=None, description="Resolved to a commit at the first `up`. Default: `main`."
    )
    download_dir: VmFolder | None = Field(
        default=None,
        description="The folder for the weights. Default: the boot disk, or memory if they do not fit.",
    )
    port: Port = Field(default=8000, description="On the VM's loopback. Further servers get the next ones.")
    chips: Annotated[int, AfterValidator(_power_of_two)] | None = Field(
        default=None, description="How many it has to itself. Default: all, or one among several models."
    )
    launcher: Words = Field(
        default=[], description="The words before the model's path or `--model`. Default: `vllm serve`."
    )
    engine: Annotated[str, AfterValidator(_known_engine)] = Field(
        default="vllm", description="The kind of server.", json_schema_extra={"enum": list(ENGINE_KINDS)}
    )
    command: Text | None = Field(default=None, description="For `command`: the shell line that starts it.")
    health: Annotated[str, matching(r"/[!-~]*", "a path, such as /health")] | None = Field(
        default=None,
        description="For `command`: the path that answers 200 when it is ready. Default: `/health`.",
    )
    args: Annotated[Args, BeforeValidator(normalise_args), AfterValidator(_check_flags)] = Field(
        default={}, description="The server's flags: a mapping, a list, or a pasted command line."
    )

    @property
    def served_name(self) -> str:
        return self.name or name_of_source(self.model)

    @property
    def adapter_names(self) -> list[str]:
        """The names besides `served_name` that a request may give as its `model`."""
        return [*self.adapters, *(name for name, _ in lora_adapters(self.args))] if self.kind.is_vllm else []

    @property
    def adapter_entries(self) -> list["Server"]:
        """Each adapter as an entry of its own, since its files get to the VM as a model's do."""
        sources = {name: _split_revision(source) for name, source in sorted(self.adapters.items())}
        return [
            Server.model_construct(name=name, model=model, revision=revision)
            for name, (model, revision) in sources.items()
        ]

    @property
    def from_hub(self) -> bool:
        return self.is_downloaded and not (self.in_a_bucket or self.is_local)

    @property
    def is_local(self) -> bool:
        """Whether the model is a folder on the user's machine."""
        return self.model.startswith(LOCAL)

    @property
    def label(self) -> str:
        """The model, as a message names it."""
        return self.model.removeprefix(LOCAL)

    @property
    def in_a_bucket(self) -> bool:
        return self.model.startswith("gs://")

    @property
    def is_downloaded(self) -> bool:
        return bool(self.model) and not self.model.startswith("/")

    @property
    def kind(self) -> EngineKind:
        return ENGINE_KINDS[self.engine]

    @model_validator(mode="before")
    @classmethod
    def _a_command_needs_no_model(cls, typed: Any) -> Any:
        if not (isinstance(typed, dict) and typed.get("engine") == "command" and is_null(typed.get("model"))):
            return typed
        return {**typed, "model": "", "name": "server" if is_null(typed.get("name")) else typed["name"]}

    @model_validator(mode="after")
    def _suits_its_engine(self) -> "Server":
        if self.revision and not self.from_hub:
            raise ValueError("a model given as a path or a bucket has no revision; remove `revision`")
        if self.adapters and not self.kind.is_vllm:
            raise ValueError("`adapters` are for `engine: vllm`")
        if self.adapters and ("lora-modules" in self.args or self.args.get("enable-lora") is False):
            raise ValueError("tpuctl sets --enable-lora and --lora-modules from `adapters`; remove the flag")
        if self.engine == "command":
            _check_command(self)
        elif self.command or self.health:
            raise ValueError("`command` and `health` are for `engine: command`")
        elif not self.model:
            raise ValueError("`model` is required")
        elif self.engine == "tpu-inference-server":
            _check_tpu_inference_server(self)
        return self


def _check_command(server: Server) -> None:
    if not server.command:
        raise ValueError("`engine: command` needs `command`, the shell line that starts the server")
    if server.args or server.launcher:
        raise ValueError("`engine: command` has no `args` or `launcher`; write them into `command`")


def _check_tpu_inference_server(server: Server) -> None:
    if server.chips:
        raise ValueError("tpu-inference-server puts every model on its first chip; remove `chips`")
    for name, value in server.args.items():
        if not (pattern := _TPU_SERVER_FLAGS.get(name)):
            known = ", ".join(_TPU_SERVER_FLAGS)
            raise ValueError(f"tpu-inference-server takes no --{name}; its args are {known}")
        if not re.fullmatch(pattern, str(value)):
            form = "a number" if "\\d" in pattern else pattern.lower().replace("|", " or ")
            raise ValueError(f"--{name} cannot be {value}; give {form}")


def adopt_flags(server: dict[str, Any]) -> None:
    """Move flags that tpuctl owns to their fields. One that disagrees stays, and is refused later."""
    args = server["args"]
    if args.get("host") in ("127.0.0.1", "localhost"):
        del args["host"]
    for flag, field in _ADOPTED.items():
        if type(args.get(flag)) in (str, int, float) and not leftover_variable(args[flag]):
            value = str(args[flag])
            if is_null(server.get(field)) or str(server[field]) == value:
                server[field] = value
                del args[flag]


def adopt_revision(server: dict[str, Any]) -> None:
    """Split a Hub URL such as `.../tree/v2` into `model` and `revision`."""
    url = HUB_URL.fullmatch(server["model"]) if isinstance(server.get("model"), str) else None
    if not url or url[2] in (None, "main"):
        return
    revision = unquote(url[2])
    if is_null(server.get("revision")) or server["revision"] == revision:
        server["model"] = url[1]
        server["revision"] = revision


def name_of(entry: dict[str, Any]) -> str:
    """Return the served name of a stored `serve` entry."""
    return str(entry["name"] or name_of_source(entry["model"]))
