"""Reading a user's file of prompts or chats."""

import contextlib
import hashlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tpuctl import text_files
from tpuctl.client.request_form import Chat, Prompt
from tpuctl.errors import UsageError
from tpuctl.recipe.bench import Bench

_MAX_PROMPT_FILE_BYTES = 2_000_000_000
_FORM = 'Give one prompt on each line, or a .jsonl file of {"prompt": "..."} or {"messages": [...]}.'


class Entry(NamedTuple):
    prompt: Prompt
    answer: str = ""  # with which a chat in the file ends


class _Kept(list[Prompt]):
    """The prompts that the runs will send, with the digest of all that there were."""

    def __init__(self, prompts: Iterable[Prompt], settings: Bench | None = None) -> None:
        needed = max(settings.requests, settings.warmup) if settings and settings.requests else None
        probes_wanted = settings.probes if settings else 0
        distinct: set[Prompt] = set()
        digest = hashlib.sha256(b"[")  # of their list in JSON
        for number, prompt in enumerate(prompts):
            written = str(prompt) if isinstance(prompt, Chat) else json.dumps(prompt)
            digest.update(f"{', ' if number else ''}{written}".encode())
            is_a_probe = len(distinct) < probes_wanted and prompt not in distinct
            if is_a_probe:
                distinct.add(prompt)
            if needed is None or number < needed or is_a_probe:
                self.append(prompt)
        digest.update(b"]")
        self.sha256 = digest.hexdigest()


def digest_of(own: list[Prompt]) -> str:
    """Return what tells one file of prompts from another."""
    return (own if isinstance(own, _Kept) else _Kept(own)).sha256


def read_prompts(settings: Bench) -> list[Prompt]:
    """Check the whole file, and return as many of its prompts as the runs need."""
    if not settings.prompts:
        return []
    path = Path(settings.prompts)
    with contextlib.suppress(MemoryError):  # leaving the block frees what was read
        return _Kept((entry.prompt for entry in entries_in(path)), settings)
    raise UsageError(
        f"The prompts in {path} do not fit in this machine's memory.",
        "Send fewer with --requests, from a file with one prompt on each line.",
    )


def entries_in(path: Path) -> Iterator[Entry]:
    is_json = Path(path.name.lower().removesuffix(".gz")).suffix in (".json", ".jsonl", ".ndjson")
    lines = text_files.lines(path, _MAX_PROMPT_FILE_BYTES)
    is_first = True
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        if not is_json:
            yield Entry(line)
        elif is_first and line.lstrip().startswith("["):
            entries = _json("\n" * (number - 1) + "\n".join([line, *lines]), str(path)) or [""]
            yield from (_entry(entry, f"{path}, entry {n}") for n, entry in enumerate(entries, start=1))
        else:
            yield _entry(_json(line, f"{path}:{number}"), f"{path}:{number}")
        is_first = False
    if is_first:
        raise UsageError(f"{path} has no prompts.", _FORM)


def _json(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{place} is not JSON: {error}.", _FORM) from None


def _entry(written: object, place: str) -> Entry:
    fields: dict[str, Any] = written if isinstance(written, dict) else {"prompt": written}
    if isinstance(fields.get("body"), dict) and "prompt" not in fields:  # a line of a batch
        fields = fields["body"]
    prompt = fields.get("prompt")
    if isinstance(prompt, str) and prompt.strip():
        return Entry(prompt)
    if "messages" in fields:
        return _chat(fields["messages"], place)
    raise UsageError(f"{place} has no text under `prompt`, and no `messages`.", _FORM)


def _chat(messages: object, place: str) -> Entry:
    if not (
        isinstance(messages, list) and all(isinstance(one, dict) and one.get("role") for one in messages)
    ):
        raise UsageError(f'{place}: `messages` is not a list of {{"role": ..., "content": ...}}.', _FORM)
    answer = messages.pop() if messages and messages[-1]["role"] == "assistant" else None
    if not messages:
        raise UsageError(f"{place}: `messages` has nothing to answer.", _FORM)
    return Entry(Chat.of(messages), Chat.of([answer]).text if answer else "")
