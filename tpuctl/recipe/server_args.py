"""`serve.args` in its normal form: a mapping from a flag's name, without dashes, to its value.

True is a bare flag and False its `--no-` form, a list is several values, and a mapping is one JSON value.
"""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import JsonValue

from tpuctl.recipe.tree import Bare, Section, as_json, is_null
from tpuctl.recipe.values import (
    NOT_INTERPOLATED,
    as_list,
    leftover_variable,
    not_too_long,
    split_command_line,
)

Args = dict[str, JsonValue]
_SHORT = {
    "-tp": "tensor-parallel-size",
    "-pp": "pipeline-parallel-size",
    "-dp": "data-parallel-size",
    "-q": "quantization",
    "-ep": "enable-expert-parallel",
    "-cc": "compilation-config",
    "-sc": "speculative-config",
}
# What a tutorial puts around the flags: comments, and the shell's redirections, `| tee` and `&`.
_COMMENT = re.compile(r"""('[^']*'|"(?:[^"\\]|\\.)*")|(?<!\S)#[^\n]*""")
_ENDING = re.compile(r"(\s{1,9}(\d?>&\d|([&\d]?>>? ?|\|&? ?tee (-a )?)[\w./~-]+|&)){1,4}\s{0,9}\Z")
_BEFORE_THE_PROGRAM = re.compile(r"[A-Za-z_]\w*=.*|env|export|nohup|exec|&&", re.ASCII | re.DOTALL)
_PROGRAM = re.compile(
    r"(vllm serve|python[\d.]*( -u)? -m vllm\.entrypoints\.(openai\.api_server|cli\.main serve)) "
)
_DEEPEST_JSON = 32


def normalise_args(typed: Any) -> Args:
    """Return the normal form of a mapping, a list or a pasted command line. Raises ValueError."""
    args = Section()
    pairs = typed.items() if isinstance(typed, dict) else _pairs(_tokens(typed))
    for flag, value in pairs:
        name, value = normalise_flag(flag, value)
        if name in args:
            raise ValueError(f"--{name} is given twice; keep one")
        args.put(name, value, getattr(typed, "origins", {}).get(flag))
    return args


def normalise_flag(flag: str, value: Any) -> tuple[str, JsonValue]:
    head, dot, path = flag.partition(".")
    if head not in _SHORT and re.match(r"-[^-]", head):
        raise ValueError(f"write {flag} in its long form, with two dashes")
    name = _SHORT.get(head, head.lstrip("-").replace("_", "-")) + dot + path
    if not re.fullmatch(r"[a-zA-Z][\w.+-]*", name, re.ASCII):
        raise ValueError(f"{flag!r} is not the name of a flag")
    value = _value(value)
    if name.startswith("no-") and isinstance(value, bool):
        return name.removeprefix("no-"), not value
    return name, value


def render_args(args: Args) -> list[str]:
    argv: list[str] = []
    for name, value in args.items():
        if isinstance(value, bool) and "." not in name:
            argv.append(f"--{name}" if value else f"--no-{name}")
        elif isinstance(value, list) and "." not in name:
            argv += [f"--{name}", *map(_text, value)]
        elif _text(value).startswith("-"):
            argv.append(f"--{name}={_text(value)}")
        else:
            argv += [f"--{name}", _text(value)]
    return argv


def json_flag(args: Args, name: str) -> dict[str, Any]:
    """Return the mapping that vLLM reads for a JSON flag. Dotted flags replace one that is given whole."""
    found: dict[str, Any] = {}
    for flag, value in args.items():
        if flag.startswith(f"{name}."):
            found = _with_value(found, flag.split(".")[1:], value)
    whole = args.get(name)
    return found or (whole if isinstance(whole, dict) else {})


def with_json_value(args: Args, name: str, path: Sequence[str], value: JsonValue) -> tuple[str, JsonValue]:
    """Return the flag that adds a value to a JSON flag, in the spelling that keeps the rest of it."""
    if any(flag.startswith(f"{name}.") for flag in args):
        return ".".join([name, *path]), value
    return name, _with_value(json_flag(args, name), path, value)


def _with_value(mapping: object, path: Sequence[str], value: JsonValue) -> dict[str, Any]:
    known = mapping if isinstance(mapping, dict) else {}
    key, *deeper = path
    return {**known, key: _with_value(known.get(key), deeper, value) if deeper else value}


def _text(value: JsonValue) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _value(value: Any) -> JsonValue:
    if isinstance(value, list):
        items = [_value(item) for item in value]
        if not items or any(isinstance(item, str) and re.match(r"-\D", item) for item in items):
            raise ValueError("a list of values must not be empty, nor hold one that starts with a dash")
        return items if len(items) > 1 else items[0]
    if isinstance(value, dict):
        typed: JsonValue = as_json(value)
        return typed
    if not isinstance(value, str):
        return True if value is None else value
    if "\0" in value:
        raise ValueError("a value must not hold a NUL character")
    if isinstance(value, Bare) and value.lower() in ("", "true", "yes", "false", "no"):
        return value.lower() not in ("false", "no")
    try:
        parsed = json.loads(value)
    except (ValueError, RecursionError):
        return str(value)
    if isinstance(parsed, dict):
        return _shallow(parsed)
    # A number only where that loses nothing of what was typed: 0.30 and 1e5 stay text.
    lossless = type(parsed) in (int, float) and repr(parsed) == value
    return parsed if lossless else str(value)


def _shallow(parsed: dict[str, JsonValue]) -> JsonValue:
    level: list[Any] = [parsed]
    for _ in range(_DEEPEST_JSON):
        mappings = [part.values() for part in level if isinstance(part, dict)]
        lists = [part for part in level if isinstance(part, list)]
        level = [*itertools.chain(*mappings, *lists)]
    if level:
        raise ValueError(f"a JSON value nests more than {_DEEPEST_JSON} deep")
    return parsed


def _is_flag(token: str) -> bool:
    return bool(re.match(r"--|-[a-zA-Z]", token))


def split_launch_line(line: str) -> tuple[dict[str, str], list[str]]:
    """Return the variables that a pasted line sets before its program, and the words of its flags."""
    words = split_command_line(_ENDING.sub("", _COMMENT.sub(lambda m: m[1] or "", not_too_long(line))))
    before = list(itertools.takewhile(_BEFORE_THE_PROGRAM.fullmatch, words))
    variables = dict(word.split("=", 1) for word in before if "=" in word)
    words = words[len(before) :]
    if not (program := _PROGRAM.match(" ".join([*words, ""]))):
        return variables, words
    words = words[len(program[0].split()) :]
    return variables, words if not words or _is_flag(words[0]) else ["--model", *words]


def _tokens(typed: Any) -> list[str]:
    if is_null(typed):
        return []
    if isinstance(typed, str):
        variables, words = split_launch_line(typed)
        if variables:
            raise ValueError(f"sets {next(iter(variables))}, which here belongs under `env`")
        return words
    if not isinstance(typed, list) or not all(isinstance(item, str) for item in typed):
        raise ValueError("write a mapping of flags, a list of words, or one command-line string")
    tokens: list[str] = []
    for item in typed:
        if re.match(r"-[\w.-]+\s", item):  # a flag and its value in one item
            tokens += split_command_line(item)
        else:
            tokens.append(item)
    return tokens


def _pairs(tokens: list[str]) -> Iterator[tuple[str, Any]]:
    if tokens and not _is_flag(tokens[0]):
        if variable := leftover_variable(tokens[0]):
            raise ValueError(f"{variable} {NOT_INTERPOLATED}")
        raise ValueError(f"starts with {tokens[0]!r}; give only flags here, and the model in serve.model")
    starts = [index for index, token in enumerate(tokens) if _is_flag(token)]
    for start, end in zip(starts, [*starts[1:], len(tokens)], strict=False):
        flag, equals, first = tokens[start].partition("=")
        words = ([first] if equals else []) + tokens[start + 1 : end]
        values = [Bare(word) if word else "" for word in words]
        yield flag, values[0] if len(values) == 1 else values or True


def lora_adapters(args: Args) -> list[tuple[str, str]]:
    """Return the name and the path of each LoRA adapter."""
    found = []
    for one in as_list(args.get("lora-modules") or []):
        if isinstance(one, dict):
            found.append((str(one.get("name")), str(one.get("path"))))
        else:
            name, _, path = str(one).partition("=")
            found.append((name, path))
    return found
