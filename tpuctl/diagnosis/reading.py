"""Finding the lines of a log that say why it failed."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from tpuctl.diagnosis import rules
from tpuctl.diagnosis.rules import Rule, Words
from tpuctl.recipe.server_args import Args

_TAIL_LINES = 25
_EVIDENCE_LINES = 8
_LONGEST_LINE = 2000
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_PREFIX = re.compile(r"(?:\((?P<process>\S+) pid=\d+\) )?(?:(?P<level>[A-Z]+) [\d-]+ [\d:.]+ \[[^]]+\] ?)?")
_ROUTINE = re.compile(r"INFO:|DEBUG:|non-default args|\[?[IW]\d{3,4} ")
_EXCEPTION = re.compile(r"[\w.]*(Error|Exception): ")
_WRAPPER = re.compile(r"Engine core initialization failed|EngineDeadError|UnsupportedArchitectureError")
_DEATH = "engine core exited unexpectedly"  # only a warning, to vLLM
_READY = "Application startup complete"


@dataclass(frozen=True)
class Diagnosis:
    cause: str | None  # None: not a failure that tpuctl knows
    message: str
    hint: str | None
    log: list[str]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class _Line:
    whole: str
    text: str  # without vLLM's prefix
    from_engine: bool
    from_api: bool
    routine: bool  # whatever it says, the program went on


def runs_in(log: Sequence[str]) -> list[list[str]]:
    """The output of each command. The agent starts it with a `$ ` line."""
    runs: list[list[str]] = [[]]
    for line in log:
        if not line.startswith("$ "):
            runs[-1].append(line)
        elif runs[-1]:
            runs.append([])
    return runs


def diagnose(log: Sequence[str], args: Args | None = None) -> Diagnosis:
    """Of one run. `args` are the server's flags."""
    lines = list(_without_frames(log))
    tail = [line.whole for line in lines[-_TAIL_LINES:]]
    ready = max((n for n, line in enumerate(lines) if _READY in line.text), default=None)
    lines = lines[ready or 0 :]  # what a server has survived is no cause
    exceptions = [
        line
        for line in lines
        if _EXCEPTION.match(line.text) and not (line.routine or _WRAPPER.search(line.text))
        if line.from_engine or ready is None  # the API's own are those of single requests
    ]
    for tier in rules.TIERS[:-1] if exceptions else rules.TIERS:
        for number, line in enumerate(lines):
            of_one_request = ready is not None and line.from_api and tier is not rules.LAST_RESORTS
            for rule in [] if line.routine or of_one_request else tier:
                match = re.search(rule.pattern, line.text)
                if match and not (
                    _any(rule.unless_after, lines[:number]) or _any(rule.unless_before, lines[number + 1 :])
                ):
                    return _explain(rule, match, args or {}, lines[number:])
    if first := next((line for line in exceptions if line.from_engine), None):
        shown = tail if first.whole in tail else [first.whole, "...", *tail]
        return Diagnosis(None, f"The engine's first error was: {first.text[:300]}", None, shown)
    return Diagnosis(None, "", None, tail)


def _any(pattern: str | None, lines: list[_Line]) -> bool:
    return bool(pattern) and any(re.search(str(pattern), line.text) for line in lines)


def _explain(rule: Rule, match: re.Match[str], args: Args, onward: list[_Line]) -> Diagnosis:
    def say(words: Words) -> str:
        return words.format(*match.groups()) if isinstance(words, str) else words(match, args)

    shown: dict[str, str] = {}
    for line in onward[:_EVIDENCE_LINES]:
        if re.fullmatch(r"Process \S+:", line.text):  # what follows is the same again
            break
        if not (shown and (line.routine or _WRAPPER.search(line.text))):
            shown.setdefault(line.text, line.whole)
    return Diagnosis(rule.cause, say(rule.message), say(rule.hint), list(shown.values()))


def _without_frames(log: Sequence[str]) -> Iterator[_Line]:
    """Frames quote source code, error texts included, and push the real error far from the end."""
    in_frames = False
    for raw in log:
        whole = _COLOUR.sub("", raw[:_LONGEST_LINE])
        prefix = _PREFIX.match(whole)
        assert prefix
        text = whole[prefix.end() :]
        in_frames = text.startswith(("Traceback (most recent", '  File "')) or (
            in_frames and text.startswith("  ")
        )
        if text.strip() and not in_frames:
            quiet = prefix["level"] in ("DEBUG", "INFO", "WARNING") or bool(_ROUTINE.match(text))
            routine = quiet and _DEATH not in text
            process = prefix["process"] or ""
            from_engine, from_api = (
                process.startswith(("Engine", "Worker")),
                process.lower().startswith("api"),
            )
            yield _Line(whole, text, from_engine, from_api, routine)
