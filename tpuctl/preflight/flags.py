"""A recipe's `serve.args`, against the flags of the vLLM version that will read them."""

import difflib
import functools
import re
from collections.abc import Mapping
from importlib import resources

from pydantic import JsonValue

from tpuctl.preflight.check import Check
from tpuctl.recipe.serve import Server
from tpuctl.recipe.server_args import Args

# A file for each version, with a line for each kind of flag: switch, toggle (has a --no- form), value, other.
_LISTS = resources.files("tpuctl.preflight") / "vllm_flags"
_REMOVED_HARMLESSLY = {
    "swap-space": "it has no effect",
    "disable-log-requests": "request logs are off unless you give --enable-log-requests",
    "use-v2-block-manager": "there is only one block manager now",
    "max-seq-len-to-capture": "it was for CUDA graphs",
    "num-scheduler-steps": "the scheduler no longer has steps",
}
_ALIASES = {"device-memory-utilization": "gpu-memory-utilization"}
_COUNT = r"[1-9][\d_]*|\d+(\.\d+)?[kKmMgG]"
_VALUES = {  # those that the sums read, or that every recipe has
    "gpu-memory-utilization": (r"0?\.\d*[1-9]\d*|1(\.0*)?|\d(\.\d+)?e-\d+", "a share of 1, such as 0.9"),
    "max-model-len": (f"{_COUNT}|-1|(?i:auto)", "a number of tokens, such as 4096 or 8k, or auto"),
    "max-num-batched-tokens": (_COUNT, "a number of tokens, such as 1024"),
    "max-num-seqs": (r"[1-9][\d_]*", "a whole number"),
}
_TRUTHS = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}


class _Refused(Exception):
    pass


def known_versions() -> list[str]:
    return sorted((file.name.removesuffix(".txt") for file in _LISTS.iterdir()), key=_number)


@functools.cache
def flags_of(version: str) -> Mapping[str, str]:
    rows = [line.split() for line in (_LISTS / f"{version}.txt").read_text().splitlines()]
    return {name: kind for kind, *names in rows for name in names}


def review(server: Server, version: str | None, can_drop: bool = True) -> tuple[Server, list[Check]]:
    """Return the server with its flags as that vLLM takes them, and the checks of those flags.

    `version` is None where it cannot be known. With `can_drop`, flags that vLLM has removed are left out.
    """
    if not server.kind.is_vllm:
        return server, []
    nearest = nearest_version(version)
    sure = nearest == version and not server.launcher
    flags = flags_of(nearest)
    checks = []
    args: Args = {}
    for name, value in server.args.items():
        if can_drop and name in _REMOVED_HARMLESSLY:
            message = f"--{name} is dropped: vLLM has removed it, and {_REMOVED_HARMLESSLY[name]}."
            checks.append(Check("flags", "warning", message))
            continue
        try:
            settled = _settle(_in_full(name, flags), value, flags)
            if settled.keys() - {name} & {*args, *server.args}:
                raise _Refused(f"--{name} repeats --{next(iter(settled))}.", "Keep one.")
            if not sure and settled.keys() - {name, _ALIASES.get(name)}:  # it may be a new flag
                raise _Refused(f"--{name} is short for --{next(iter(settled))}.", "Write it in full.")
        except _Refused as refused:
            problem, hint = refused.args
            check = Check("flags", "fail", f"vLLM {nearest}: {problem}", hint)
            checks.append(check if sure else check.softened("the nearest version whose flags are known"))
            settled = {name: value}
        if not settled:
            checks.append(
                Check("flags", "warning", f"--{name} has no --no- form. It is off when left out, so it is.")
            )
        args |= settled
    if args and not any(check.message.startswith("vLLM") for check in checks):
        caveat = "" if sure else ", the nearest version whose flags are known"
        checks.append(
            Check(
                "flags",
                "pass",
                f"vLLM {nearest}{caveat}{caveat and ','} has every flag.",
            )
        )
    return server.model_copy(update={"args": args}), checks


def in_full(name: str) -> str:
    """Return the flag of the newest vLLM that a name is short for, or else the name."""
    try:
        return _in_full(name, flags_of(nearest_version(None)))
    except _Refused:
        return name


def suggestion(name: str) -> str | None:
    close = difflib.get_close_matches(name.lower(), flags_of(nearest_version(None)), n=1, cutoff=0.75)
    return close[0] if close and name not in _REMOVED_HARMLESSLY else None


def _in_full(name: str, flags: Mapping[str, str]) -> str:
    """Return the flag that a name is short for, or raise. vLLM takes any unique prefix for the flag."""
    head, dot, path = name.partition(".")
    if head in flags or f"no-{head}" in flags:
        return _ALIASES.get(name, name)
    longer = sorted(flag for flag in flags if flag.startswith(head))
    if len(longer) == 1:
        return longer[0] + dot + path
    if longer:
        raise _Refused(
            f"--{head} is ambiguous.", f"Write one of: {', '.join(f'--{flag}' for flag in longer[:6])}."
        )
    if elsewhere := [version for version in known_versions() if head in flags_of(version)]:
        raise _Refused(
            f"there is no --{head}.", f"Remove it, or use a version that has it: {', '.join(elsewhere)}."
        )
    close = suggestion(head)
    raise _Refused(
        f"there is no --{head}.", f"Did you mean --{close}?" if close else f"Remove --{head} from serve.args."
    )


def _settle(name: str, value: JsonValue, flags: Mapping[str, str]) -> Args:
    kind = flags.get(name, "other")
    if kind in ("switch", "toggle"):
        truth = _TRUTHS.get(str(value).lower())
        if truth is None:
            raise _Refused(f"--{name} takes no value.", f"Write `{name}: true` or `{name}: false`.")
        return {name: truth} if truth or kind == "toggle" else {}
    if kind == "value" and isinstance(value, bool):
        raise _Refused(
            f"--{name} needs a value.",
            "Give one or remove the flag. Quote a true or false that is meant as text.",
        )
    if kind == "value" and isinstance(value, list):
        raise _Refused(
            f"--{name} takes one value, and has {len(value)}.", "Quote a value that is JSON or has spaces."
        )
    pattern, form = _VALUES.get(name, ("(?s).*", ""))
    if not re.fullmatch(pattern, str(value)):
        raise _Refused(f"--{name} cannot be {str(value)[:40]}.", f"Give {form}.")
    if isinstance(value, str) and re.fullmatch(r"\{\s*[\w-]+\s*:.*\}", value):
        raise _Refused(
            f"the value of --{name} is not JSON.", "Put it in single quotes, to keep its own quotes."
        )
    return {name: value}


def nearest_version(version: str | None) -> str:
    known = known_versions()
    if not version:
        return known[-1]
    return min(reversed(known), key=lambda other: (abs(_number(other) - _number(version)), other != version))


def _number(version: str) -> int:
    major, minor, patch = [*map(int, re.findall(r"\d{1,6}", version)), 0, 0, 0][:3]
    return (major * 1000 + minor) * 1000 + patch
