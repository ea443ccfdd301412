"""The output and the error file, in OpenAI's shape. They are the only record of which rows are done."""

import contextlib
import json
import os
import secrets
import shutil
from collections import deque
from dataclasses import dataclass
from pathlib import Path

from tpuctl import masking
from tpuctl.batching.index import Index
from tpuctl.batching.link import Reply
from tpuctl.client import answers
from tpuctl.client.answers import Json
from tpuctl.errors import StateError, UsageError

_OUTPUT, _ERRORS = range(2)
_LINE_START = b'{"id": "batch_req_'


@dataclass
class Tally:
    succeeded: int = 0
    failed: int = 0
    input_tokens: int = 0
    output_tokens: int = 0

    @property
    def written(self) -> int:
        return self.succeeded + self.failed

    def add(self, file: int, entry: Json) -> None:
        if file == _ERRORS:
            self.failed += 1
            return
        read, generated = answers.tokens_used(entry["response"]["body"])
        self.succeeded += 1
        self.input_tokens += read
        self.output_tokens += generated


class Results:
    """Appends one line for each row. What the disk refuses waits in memory for `flush`."""

    def __init__(self, output: Path, errors: Path) -> None:
        self.output = output
        self.errors = errors
        self.tally = Tally()
        self.first_failure = ""  # of a row, in words
        self.refusal: StateError | None = None  # why lines are waiting
        self._paths = (output, errors)
        self._descriptors: dict[int, int] = {}
        self._sizes: dict[int, int] = {}
        self._waiting: deque[tuple[int, Json]] = deque()

    def read_back(self, index: Index, with_errors: bool = True) -> None:
        """Tell the index what has been written. A line that a kill has cut short is dropped."""
        self.tally = Tally()
        index.forget_written()
        for file in (_OUTPUT, _ERRORS) if with_errors else (_OUTPUT,):
            try:
                with contextlib.suppress(FileNotFoundError):
                    self._read_back(index, file)
            except OSError as error:
                raise self._unwritable(file, error) from None

    def _read_back(self, index: Index, file: int) -> None:
        path = self._paths[file]
        start = 0
        with path.open("r+b") as stream:
            for number, line in enumerate(stream, start=1):
                is_whole = line.endswith(b"\n")
                try:
                    if line.strip():
                        self._take_in(index, file, line, start)
                except (ValueError, LookupError, TypeError, AttributeError):
                    # After a power cut, the end of a file may be zeros.
                    begun = line.partition(b"\0")[0][: len(_LINE_START)]
                    if is_whole or not _LINE_START.startswith(begun):
                        raise UsageError(
                            f"{path}:{number}: this is not the one result of a row of {index.path}.",
                            "Remove the line, and run this again. A row with no result is sent again.",
                        ) from None
                    stream.truncate(start)
                    return
                if not is_whole:
                    stream.write(b"\n")
                start += len(line)

    def _take_in(self, index: Index, file: int, line: bytes, start: int) -> None:
        entry = json.loads(line)
        self._count(file, entry)
        if not index.note_written(entry["custom_id"], file, start, len(line) + (not line.endswith(b"\n"))):
            raise LookupError

    def begin(self, without_errors: bool) -> None:
        """Make the output. With `without_errors`, drop the failures of earlier runs."""
        file = _ERRORS
        try:
            self.errors.parent.mkdir(parents=True, exist_ok=True)
            if without_errors:
                self.errors.unlink(missing_ok=True)
            file = _OUTPUT  # last, since an output says that the error file is this batch's
            self._descriptor(file)
        except OSError as error:
            raise self._unwritable(file, error) from None

    def add(self, custom_id: str, reply: Reply, gave_up: str | None = None) -> None:
        """Write a row's last reply. `gave_up` is the code for one that had no usable answer."""
        entry: Json = {"id": f"batch_req_{secrets.token_hex(16)}", "custom_id": custom_id}
        response = {"status_code": reply.status, "request_id": reply.request_id, "body": reply.body}
        if gave_up:
            entry |= {"response": None, "error": {"code": gave_up, "message": masking.masked(reply.problem)}}
        else:  # a refusal may quote the key. An answer is data, and stays as it is
            entry |= {
                "response": response if reply.is_answer else masking.masked_data(response),
                "error": None,
            }
        self._waiting.append((_OUTPUT if reply.is_answer else _ERRORS, entry))
        if not self.refusal:
            self.flush()

    def flush(self) -> None:
        self.refusal = None
        while self._waiting:
            file, entry = self._waiting[0]
            line = json.dumps(entry).encode() + b"\n"
            try:
                _append(self._descriptor(file), line)
            except OSError as error:
                self.refusal = self._unwritable(file, error)
                return
            self._waiting.popleft()
            self._sizes[file] += len(line)
            self._count(file, entry)

    def _count(self, file: int, entry: Json) -> None:
        self.tally.add(file, entry)
        if file == _ERRORS and not self.first_failure:
            response = entry["response"]
            reply = Reply(response["status_code"], response["body"]) if response else None
            why = reply.in_words if reply else answers.error_text(entry)
            self.first_failure = f"The first is {entry['custom_id'][:80]!r}: {why}"

    def sync(self) -> None:
        """Make what has been written outlast a power cut. Any thread may call this."""
        for file, descriptor in list(self._descriptors.items()):
            try:
                os.fsync(descriptor)
            except OSError as error:
                raise self._unwritable(file, error) from None

    def require_in_place(self) -> None:
        """Raise if a file has been moved, emptied or saved by an editor, since its rows would be missing."""
        for file, descriptor in self._descriptors.items():
            path = self._paths[file]
            ours = os.fstat(descriptor)
            if not (
                path.exists() and os.path.samestat(path.stat(), ours) and ours.st_size == self._sizes[file]
            ):
                raise StateError(
                    f"Something else has moved or changed {path}.",
                    "The next run sends the rows that it lacks.",
                )

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    def put_in_order(self, index: Index, draft: Path) -> None:
        """Sort both files like the input. Each is replaced only by a whole copy."""
        self.read_back(index)
        for file, path in enumerate(self._paths):
            if not path.exists():
                continue
            # The draft must be on the file system of what it replaces.
            copy = draft if file == _OUTPUT else path.with_name(f".{path.name}.draft")
            try:
                with path.open("rb", buffering=0) as source, copy.open("wb") as target:
                    shutil.copymode(path, copy)
                    for start, size in index.places_in_order(file):
                        target.write(os.pread(source.fileno(), size, start))
                    target.flush()
                    os.fsync(target.fileno())
                os.replace(copy, path)
            except OSError as error:
                raise StateError(
                    f"Every row is written, but {path} cannot be sorted: {error.strerror}.",
                    "That takes room for a copy of it. Free some space, then run this again.",
                ) from None
            finally:
                copy.unlink(missing_ok=True)

    def _descriptor(self, file: int) -> int:
        if file not in self._descriptors:
            flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
            self._descriptors[file] = os.open(self._paths[file], flags, 0o666)
            self._sizes[file] = os.fstat(self._descriptors[file]).st_size
        return self._descriptors[file]

    def _unwritable(self, file: int, error: OSError) -> StateError:
        return StateError(
            f"Cannot write {self._paths[file]}: {error.strerror}.",
            "Free some space or make it writable, then run this again.",
        )


def _append(descriptor: int, line: bytes) -> None:
    """Append a whole line, or nothing."""
    written = 0
    try:
        while written < len(line):
            written += os.write(descriptor, line[written:])
    except OSError:
        if written:
            os.ftruncate(descriptor, os.fstat(descriptor).st_size - written)
        raise
