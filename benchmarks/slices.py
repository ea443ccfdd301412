"""What the command needs to set up 64 hosts, against 16, and to run a job a second time."""

import contextlib
import time
from collections.abc import Iterator

import psutil

from benchmarks.measuring import Figure, in_turns, new_user, timed


def figures() -> Iterator[Figure]:
    small, large = _peaks("v6e-64"), _peaks("v6e-256")
    for what, few, many in zip(("Threads", "Resident megabytes"), small, large, strict=True):
        yield Figure(
            f"{what} of `up`, 64 hosts against 16", many / few, "x", at_most=2, detail=f"{many} against {few}"
        )
    yield _second_run()


def _second_run() -> Figure:
    with new_user() as cli:
        (cli.folder / "app" / ".git").mkdir(parents=True)
        (cli.folder / "app" / "requirements.txt").write_text("tabulate")
        (cli.folder / "app" / "main.py").write_text("import tabulate")
        cli("up", cli.recipe({"tpu": {"type": "v6e-1"}}), "--sandbox")
        try:
            first = timed(lambda: cli("run", "app/main.py", "--on=demo"))
            (again,) = in_turns(5, lambda: timed(lambda: cli("run", "app/main.py", "--on=demo")))
        finally:
            cli("down", "--force")
    return Figure(
        "`run` that reuses its environment", again, " s", at_most=2, detail=f"{again / first:.2f}x the first"
    )


def _peaks(tpu_type: str) -> tuple[int, int]:
    threads = megabytes = 0
    with new_user() as cli:
        up = cli.start("up", cli.recipe({"tpu": {"type": tpu_type}}), "--sandbox")
        try:
            process = psutil.Process(up.pid)
            while up.poll() is None:
                with contextlib.suppress(psutil.Error):
                    threads = max(threads, process.num_threads())
                    megabytes = max(megabytes, process.memory_info().rss // 10**6)
                time.sleep(0.05)
            if up.returncode:
                raise RuntimeError(up.communicate()[1])
        finally:
            cli("down", "--force")
    return threads, megabytes
