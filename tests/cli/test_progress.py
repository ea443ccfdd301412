"""Progress on a terminal."""

from tpuctl.display.progress import Progress


def test_on_a_narrow_terminal_prose_breaks_between_words_and_a_command_not_at_all(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "30")
    progress = Progress()
    progress._is_terminal = True
    prose, command = (
        "Nothing ends them: the TPUs bill until deleted.",
        "To end it: tpuctl down 12345678 --force",
    )
    progress.line(f"{prose}\n{command}")
    *lines, last = capsys.readouterr().err.splitlines()
    assert (" ".join(lines).split(), len(lines), last) == (prose.split(), 2, command)
