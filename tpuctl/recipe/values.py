"""The small types of a recipe, each with one normal spelling."""

import posixpath
import re
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo

from tpuctl.masking import SECRET_NAME
from tpuctl.recipe.accelerators import normalise_type

_UNITS = {
    spelling: seconds
    for seconds, spellings in {
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
    }.items()
    for spelling in spellings.split()
}
_AMOUNT = r"(\d{1,9}(?:\.\d+)?)\s*([a-z]+)\s*"
_LONGEST_COMMAND_LINE = 30_000
NOT_INTERPOLATED = "is a shell variable, and nothing in a recipe is expanded; write its value, or use --set"
HUB_URL = re.compile(
    r"(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)/([^?#]*?)(?:/(?:tree|blob)/(refs/\w+/[^/?#]+|[^/?#]+)[^?#]*)?/?([?#].*)?"
)
BUCKET_PATTERN = r"gs://[a-z0-9][-\w.]+[a-z0-9](/[-\w./]*)?"
LOCAL = "file://"  # before the absolute path of a model on this machine. A bare one is on the VM
NAME_PATTERN = r"[a-z0-9]([-a-z0-9]{0,38}[a-z0-9])?"


def parse_duration(value: Any) -> int:
    """Return a duration in seconds. An int comes only from a stored recipe: what people type is text."""
    if isinstance(value, int):
        return value
    text = str(value).strip().lower()
    if re.fullmatch(r"[\d.]+", text):
        raise ValueError(f"{text} has no unit; write {text}s, {text}m or {text}h")
    parts = re.findall(_AMOUNT, text) if re.fullmatch(f"(?:{_AMOUNT})+", text) else []
    if not parts or any(unit not in _UNITS for _, unit in parts):
        raise ValueError(f"{value!r} is not a duration; write it like 90m, 1h30m or 2 hours")
    seconds = round(sum(float(amount) * _UNITS[unit] for amount, unit in parts))
    if not 1 <= seconds <= 365 * 86400:
        raise ValueError("a duration must be between 1s and 365d")
    return seconds


def parse_dollars(value: Any) -> float:
    found = re.fullmatch(
        r"\$? *(\d{1,3}(?:,\d{3}){1,2}|\d{1,9})(\.\d{1,9})? *(\$|usd|dollars?)?", str(value).strip().lower()
    )
    if not (found and (dollars := float(found[1].replace(",", "") + (found[2] or ""))) >= 0.01):
        raise ValueError(
            f"{value!r} is not an amount in dollars, of a cent or more; write it like 50 or 12.50"
        )
    return dollars


def parse_gigabytes(value: Any) -> int:
    """Return a disk's size. Google's GB are binary, as gcloud reads them."""
    found = re.fullmatch(r"(\d{1,6}(?:\.\d+)?) *(?:([gt])i?b?)?", str(value).strip().lower())
    size = round(float(found[1]) * {"t": 1024}.get(found[2], 1)) if found else 0
    if not 50 <= size <= 65536:
        raise ValueError(f"{value!r} is not a size between 50GB and 64TB")
    return size


def parse_patience(text: str) -> int:
    """Like `parse_duration`, for a wait that may be none at all."""
    return 0 if re.fullmatch(r"0+|(0+ *[smhd] *)+", text.strip()) else parse_duration(text)


def as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def as_items(value: Any) -> Any:
    """Return the value as a list, splitting text at commas as a flag gives it."""
    plain = isinstance(value, str) and not value.startswith("{")
    return [item.strip() for item in value.split(",")] if plain else as_list(value)


def _beside_the_recipe(path: str, info: ValidationInfo) -> str:
    folder: Path = (info.context or {}).get("folder", Path())
    return posixpath.abspath(folder / posixpath.expanduser(path))


def leftover_variable(value: Any, deep: bool = True) -> str | None:
    """Return the first `$NAME` that a shell would have replaced. In prose or a template, `$` is just text."""
    if deep and isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return next(filter(None, map(leftover_variable, items)), None)
    if not isinstance(value, str) or (re.search(r"\s", value) and not value.startswith('{"')):
        return None
    # A JSON schema has keys such as "$ref", and pointers such as #/$defs/Name.
    found = re.search(r'(?<!\\)\$(\{\w[^}]{0,80}\}|(?!defs/)[A-Za-z_]\w*\b(?!"\s*:))', value)
    return found[0] if found else None


def not_too_long(text: str) -> str:
    if len(text) > _LONGEST_COMMAND_LINE:
        raise ValueError(f"is over {_LONGEST_COMMAND_LINE} characters; send long values with install.files")
    return text


def split_command_line(text: str) -> list[str]:
    """Split text as a shell would, with continued lines joined. Nothing is expanded."""
    not_too_long(text)
    try:
        return shlex.split(re.sub(r"\\[ \t]*(\r?\n|$)|(?<=\s)\\(?=\s+-)", " ", text))
    except ValueError as error:
        raise ValueError(f"cannot be split into arguments: {str(error).lower()}") from None


def as_words(value: Any) -> Any:
    return split_command_line(value) if isinstance(value, str) else value


def _no_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("must not hold a NUL character")
    return text


def matching(pattern: str, wanted: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"{text!r} is not {wanted}")
        return text

    return AfterValidator(check)


def _zone(text: str) -> str:
    zone = text.strip().lower()
    if re.fullmatch(r"[a-z]+-[a-z]+\d+", zone):
        raise ValueError(f"{zone} is a region; name one of its zones, such as {zone}-a")
    if not re.fullmatch(r"[a-z]+-[a-z]+\d+-[a-z][a-z0-9]*", zone):
        raise ValueError(f"{text!r} is not a zone; write it like us-east5-a")
    return zone


def as_local_source(text: str, folder: Path) -> str:
    """Return `./x`, `../x` or `~/x` as an absolute `file://` path, and any other text as it is."""
    if not re.match(r"(\.\.?|~)(/|$)|file:///", text):
        return text
    return LOCAL + posixpath.abspath(folder / posixpath.expanduser(text.removeprefix(LOCAL)))


def name_of_source(source: str) -> str:
    """Return the name that a model is served under unless it is given one."""
    return (posixpath.basename(source).lstrip("-") or "model") if source.startswith(LOCAL) else source


def model_source(text: str, info: ValidationInfo) -> str:
    text = as_local_source(text, (info.context or {}).get("folder", Path()))
    if text.startswith(LOCAL + "/"):
        return text
    if text.startswith("gs://"):
        if not re.fullmatch(BUCKET_PATTERN, text.replace("=", "-")):  # as in a sweep's lr=1e-4
            raise ValueError(f"{text!r} is not a folder in a bucket, such as gs://my-bucket/models/llama")
        return text.rstrip("/")
    if not text or text.startswith("/"):
        return text
    url = HUB_URL.fullmatch(text.strip())
    if url and url[2] not in (None, "main"):
        raise ValueError(f"the URL names revision {url[2]}, and `revision` another; keep one")
    repo = url[1] if url else text.strip().rstrip("/")
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", repo, re.ASCII) or ".." in repo or "--" in repo:
        raise ValueError(
            f"{text!r} is neither a Hub id (Qwen/Qwen2-7B-Instruct), a folder here (./my-finetune) "
            "nor an absolute path on the VM"
        )
    return repo


def _without_v(version: Any) -> Any:
    return version.removeprefix("v") if isinstance(version, str) else version


def _keys(check: Callable[[str], str | None]) -> AfterValidator:
    def check_all(mapping: dict[str, str]) -> dict[str, str]:
        problems = [problem for key in mapping if (problem := check(key))]
        if problems:
            raise ValueError("; ".join(problems))
        return mapping

    return AfterValidator(check_all)


_VARIABLE = r"[A-Za-z_][A-Za-z0-9_]*"


def _env_problem(key: str) -> str | None:
    if SECRET_NAME.fullmatch(key):
        return f"{key} is a secret: export it in your shell and list it under `secrets`"
    return None if re.fullmatch(_VARIABLE, key) else f"{key!r} is not a variable name"


def _label_problem(key: str) -> str | None:
    if key.startswith("tpuctl-"):
        return f"{key}: labels that start with tpuctl- are tpuctl's own"
    valid = re.fullmatch(r"[a-z][a-z0-9_-]{0,62}", key)
    return None if valid else f"{key!r} is not a label: start with a letter, and use a-z, 0-9, _ and -"


AnyText = Annotated[str, AfterValidator(_no_nul)]
Text = Annotated[AnyText, Field(min_length=1)]
LocalPath = Annotated[Text, AfterValidator(_beside_the_recipe)]
Words = Annotated[list[AnyText], BeforeValidator(as_words)]
Duration = Annotated[int, BeforeValidator(parse_duration)]
Dollars = Annotated[float, BeforeValidator(parse_dollars)]
Port = Annotated[int, Field(ge=1, le=65535)]
Name = Annotated[str, matching(NAME_PATTERN, "a name: use at most 40 of a-z, 0-9 and inner hyphens")]
Project = Annotated[str, matching(r"[a-z0-9][-a-z0-9.:]*", "a project id, such as my-project-123")]
Zone = Annotated[str, AfterValidator(_zone)]
TpuType = Annotated[str, AfterValidator(lambda text: text and normalise_type(text))]
Model = Annotated[AnyText, AfterValidator(model_source)]
Version = Annotated[str, BeforeValidator(_without_v), matching(r"\d[\w.+!]*", "a version, such as 0.32.0")]
# These become arguments of other programs, where a leading dash would make them options.
Operand = Annotated[Text, matching(r"[^-].*", "allowed: it starts with a dash")]
Operands = Annotated[list[Operand], BeforeValidator(as_list)]
# A pasted token matches too, so the value is not echoed.
SecretName = Annotated[str, Field(pattern=f"^{_VARIABLE}$")]
Bucket = Annotated[str, matching(BUCKET_PATTERN, "a bucket, such as gs://my-bucket/folder")]
MountPoint = Annotated[str, matching(r"(/[\w][-\w.]*)+", "an absolute path on the VM, such as /mnt/data")]
VmFolder = Annotated[str, matching(r"~?/[^:$\x00]*", "an absolute path on the VM")]
Env = Annotated[dict[str, AnyText], _keys(_env_problem)]
LabelValue = Annotated[str, matching(r"[a-z0-9_-]{0,63}", "a label value: use a-z, 0-9, _ and -")]
Labels = Annotated[dict[str, LabelValue], _keys(_label_problem)]
