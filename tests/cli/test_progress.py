"""Progress on a terminal."""

from tpuctl.display.progress import Progress


def test_on_a_narrow_terminal_prose_breaks_between_words_and_a_command_not_at_all(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "30")
    progress = Progress()
    progress._is_terminal = True
    progress.line("Nothing ends them, as `tpuctl list` shows. To end it: tpuctl down 12345678 --force")
    progress.line("Or: gcloud compute tpus queued-resources delete it")
    assert capsys.readouterr().err.splitlines() == [
        "Nothing ends them, as",
        "`tpuctl list` shows. To end",
        "it:",
        "tpuctl down 12345678 --force",
        "Or: gcloud compute tpus queued-resources delete it",
    ]
