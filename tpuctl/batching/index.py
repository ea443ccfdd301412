"""A batch's input, checked whole, and which of its rows have been written."""

import contextlib
import hashlib
import sqlite3
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from tpuctl import text_files
from tpuctl.batching import rows
from tpuctl.batching.rows import Row
from tpuctl.errors import StateError, UsageError

_PROBLEMS_SHOWN = 10
_MOST_MODELS = 1000
_ROWS_A_REPORT = 20_000
_FORM = 'A line is like {"messages": [...]}, or {"custom_id": "a", "url": "/v1/embeddings", "body": {...}}.'


class Index:
    """The rows' ids and lines. They are kept in a temporary file, so memory does not grow with them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.total = 0
        self.digest = ""  # of the requests, however the file is saved
        self.models: Counter[str | None] = Counter()  # how many rows name each
        self._problems: list[str] = []
        self._bad_lines = 0
        self._database = sqlite3.connect("", check_same_thread=False)  # one thread at a time uses it
        self._database.executescript(
            "PRAGMA journal_mode = OFF;"
            "CREATE TABLE rows (line INTEGER PRIMARY KEY, id BLOB, checksum INTEGER);"
            "CREATE TABLE written (line INTEGER PRIMARY KEY, file INTEGER, start INTEGER, size INTEGER);"
        )

    def close(self) -> None:
        self._database.close()

    def check(self, progress: Callable[[int], None]) -> None:
        """Read the whole file. Raise with the lines that are wrong, if any is."""
        if self.path.exists() and not self.path.is_file():
            raise UsageError(
                f"{self.path} is not an ordinary file.", "A batch reads it more than once, so save it first."
            )
        with _explaining_a_full_disk():
            self._database.executemany("INSERT INTO rows VALUES (?, ?, ?)", self._entries(progress))
            self._database.execute("CREATE INDEX by_id ON rows (id)")
            repeats = (
                "SELECT later.line, first, id FROM rows AS later JOIN"
                " (SELECT id, min(line) AS first FROM rows GROUP BY id HAVING count(*) > 1) USING (id)"
                " WHERE later.line > first ORDER BY later.line"
            )
            for line, first, key in self._database.execute(repeats):
                shown = key.decode(errors="replace")[:80]
                self._note_problem(line, f"the custom_id {shown!r} is that of line {first} too")
        if self._problems:
            more = self._bad_lines - len(self._problems)
            rest = [f"{more:,} more lines are wrong."] if more else []
            raise UsageError("\n".join([*self._problems, *rest]), f"Nothing was sent. {_FORM}")
        if not self.total:
            raise UsageError(f"{self.path} has no requests.", _FORM)

    def _entries(self, progress: Callable[[int], None]) -> Iterator[tuple[int, bytes, int]]:
        digest = hashlib.sha256()
        for line, text in self._lines():
            try:
                row = rows.parse(text, line)
                body = _encoded(row)
            except ValueError as problem:
                self._note_problem(line, str(problem))
                continue
            key = _key(row.custom_id)
            digest.update(b"%d %b %b %b\n" % (len(key), key, row.route.encode(), body))
            self.models[row.model] += 1
            if len(self.models) > _MOST_MODELS:
                raise UsageError(
                    f"{self.path}:{line}: the rows name over {_MOST_MODELS:,} models.", "Check their `model`."
                )
            self.total += 1
            if not self.total % _ROWS_A_REPORT:
                progress(self.total)
            yield line, key, _checksum(text)
        self.digest = digest.hexdigest()

    def _lines(self) -> Iterator[tuple[int, str]]:
        numbered = enumerate(text_files.lines(self.path, max_line=rows.MAX_LINE), start=1)
        return ((line, text) for line, text in numbered if text.strip())

    def _note_problem(self, line: int, problem: str) -> None:
        self._bad_lines += 1
        if len(self._problems) < _PROBLEMS_SHOWN:
            self._problems.append(f"{self.path}:{line}: {problem}.")

    def note_written(self, custom_id: str, file: int, start: int, size: int) -> bool:
        """Record where a row's result is. Return False if there is no such row, or it has one already."""
        with _explaining_a_full_disk():
            added = self._database.execute(
                "INSERT OR IGNORE INTO written SELECT line, ?, ?, ? FROM rows WHERE id = ?",
                (file, start, size, _key(custom_id)),
            )
        return bool(added.rowcount)

    def forget_written(self) -> None:
        with _explaining_a_full_disk():
            self._database.execute("DELETE FROM written")

    def places_in_order(self, file: int) -> Iterator[tuple[int, int]]:
        """Yield the start and size of each result in a file, in the order of the input."""
        return self._database.execute("SELECT start, size FROM written WHERE file = ? ORDER BY line", (file,))

    def unwritten(self) -> Iterator[Row]:
        """Yield the rows that have no result. Raise at one that is no longer as it was checked."""
        query = (
            "SELECT line, checksum FROM rows LEFT JOIN written USING (line) WHERE file IS NULL ORDER BY line"
        )
        lines = self._lines()
        for line, checksum in self._database.execute(query):
            text = next((text for number, text in lines if number >= line), "")
            if _checksum(text) != checksum:
                raise UsageError(
                    f"{self.path}:{line}: the file has changed while the batch ran.",
                    "Put it back as it was, and run this again.",
                )
            yield rows.parse(text, line)


def _encoded(row: Row) -> bytes:
    try:
        return row.encoded()
    except ValueError:
        raise ValueError("it has NaN or an infinite number, which JSON lacks") from None


def _key(custom_id: str) -> bytes:
    return custom_id.encode(errors="surrogatepass")


def _checksum(text: str) -> int:
    return zlib.crc32(text.encode())


@contextlib.contextmanager
def _explaining_a_full_disk() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise StateError(
            f"Cannot keep the index of the rows in a temporary file: {error}.",
            "Free some space, or set TMPDIR to a folder that has some.",
        ) from None
