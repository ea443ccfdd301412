"""The one reader of users' text files, and each kind of file that it reads."""

import hashlib
import json
from unittest import mock

import pytest

from tpuctl import text_files
from tpuctl.bench.prompt_file import digest_of, read_prompts
from tpuctl.errors import UsageError
from tpuctl.jobs.submission import of_script
from tpuctl.recipe import tree
from tpuctl.recipe.bench import Bench


@pytest.mark.parametrize("mark", ["", "\ufeff"], ids=["plain", "marked"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_every_kind_of_file_opens_in_every_unicode_encoding(tmp_path, encoding, mark):
    files = {
        "recipe.yaml": "name: twö 😀\r\n",
        "prompts.txt": "one\r\ntwö 😀\r\n",
        "requirements.txt": "numpy  # twö\r\n",
        ".tpuctlignore": "*.txt\r\n*.yaml\r\n",
    }
    for name, text in files.items():
        (tmp_path / name).write_bytes((mark + text).encode(encoding))
    (tmp_path / "main.py").touch()
    job = of_script(tmp_path / "main.py", [])

    assert tree.read_text(tmp_path / "recipe.yaml") == files["recipe.yaml"]
    assert read_prompts(Bench(prompts=str(tmp_path / "prompts.txt"))) == ["one", "twö 😀"]
    assert job.needs.lines == ["numpy"]
    assert set(job.bundle.manifest) == {"main.py", ".tpuctlignore"}


@pytest.mark.parametrize(
    ("content", "says"),
    [
        ("one\ntwö".encode("cp1252"), "notes.txt:2: this is not UTF-8"),
        (b"\xef\xbb\xbf\n\n\xff", "notes.txt:3: this is not UTF-8"),
        ("\u010a\nb".encode("utf-16")[:-1], "notes.txt:2: this is not UTF-8"),
        (b"x" * 2_000_001, "notes.txt is over 2 MB"),
        (None, "Cannot read .*notes.txt: No such file"),
    ],
    ids=["cp1252", "marked", "cut", "large", "missing"],
)
def test_an_error_names_the_file_the_cause_and_the_fix(tmp_path, content, says):
    if content:
        (tmp_path / "notes.txt").write_bytes(content)

    with pytest.raises(UsageError, match=says) as caught:
        text_files.read(tmp_path / "notes.txt", 2_000_000)

    assert caught.value.hint


def test_a_file_of_exactly_the_limit_is_read_whole(tmp_path):
    (tmp_path / "notes.txt").write_bytes(b"x" * 2_000_000)

    assert len(text_files.read(tmp_path / "notes.txt", 2_000_000)) == 2_000_000


def test_an_ignore_file_may_hold_any_bytes_as_for_git(tmp_path):
    (tmp_path / ".gitignore").write_bytes("# café\n*.log\n".encode("cp1252"))
    (tmp_path / "main.py").touch()
    (tmp_path / "a.log").touch()

    assert set(of_script(tmp_path / "main.py", []).bundle.manifest) == {"main.py", ".gitignore"}


def test_lines_are_whole_across_the_pieces_that_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "_PIECE_BYTES", 4)
    (tmp_path / "notes.txt").write_bytes("one\r\ntwö 😀\rthree\u2028four\nfive".encode())

    assert list(text_files.lines(tmp_path / "notes.txt", 100)) == ["one", "twö 😀", "three\u2028four", "five"]


def test_only_the_prompts_that_will_be_sent_are_kept(tmp_path):
    prompts = ["a", "a", "a", "a", "b", "c"]
    (tmp_path / "prompts.txt").write_text("\n".join(prompts))
    kept = read_prompts(Bench(prompts=str(tmp_path / "prompts.txt"), requests=2, warmup=1, probes=2))

    assert kept == ["a", "a", "b"]
    assert digest_of(kept) == hashlib.sha256(json.dumps(prompts).encode()).hexdigest()


def test_prompts_that_do_not_fit_in_memory_are_refused(monkeypatch):
    monkeypatch.setattr(text_files, "lines", mock.Mock(side_effect=MemoryError))

    with pytest.raises(UsageError, match="do not fit"):
        read_prompts(Bench(prompts="prompts.txt"))
