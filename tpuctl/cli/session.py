"""One run of one command: its output, and the one place where errors are reported."""

import atexit
import contextlib
import functools
import gc
import inspect
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import typer

from tpuctl.app.app import App
from tpuctl.cli import options
from tpuctl.display import output
from tpuctl.display.progress import Progress
from tpuctl.display.text import quoted
from tpuctl.errors import DeclinedError, Hangup, Terminated, TpuctlError, UsageError, as_error

TRAILING = "tpuctl.trailing"


class Session(App):
    """An `App` that prints on the terminal."""

    def __init__(self, as_json: bool, verbose: bool) -> None:
        self.progress = Progress()
        super().__init__(self.progress)
        self.as_json = as_json
        self.verbose = verbose
        self.trailing: list[str] = []  # what follows `--`
        self.failure_code: int | None = None  # replaces the usual codes where a program's status is passed on
        self._shown: TpuctlError | None = None

    def close(self) -> None:
        self.progress.pause()
        super().close()

    def line(self, text: str, style: str = "") -> None:
        """Print on stderr."""
        self.progress.line(text, style, self.sandbox)

    def refuse_json(self, mode: str) -> None:
        if self.as_json:
            raise UsageError(f"--json does not work with {mode}.", "Leave one of them out.")

    def result(self, document: dict[str, Any], text: str | None, reveal: bool = False) -> None:
        """Print the command's result on stdout. With `reveal`, it is there to hand over a secret."""
        self.progress.pause()
        if self.as_json:
            output.document(document, reveal)
        elif text is not None:
            output.out(text, reveal=reveal)

    def conclude(self, document: dict[str, Any], text: str, error: TpuctlError | None) -> None:
        """Print a report, and then raise the failure that it has found, if any."""
        if not error:
            self.result(document, text)
            return
        self.findings = document
        with contextlib.suppress(OSError):  # a closed pipe must not turn it into a success
            if not self.as_json:
                self.result(document, text)
        raise error

    def show(self, error: TpuctlError) -> None:
        """Print what happened and what to do, once: a question may have needed it early."""
        self.progress.pause()
        if error is self._shown:
            return
        self._shown = error
        if error.log:
            self.line("\n".join(quoted(error.log)), "dim")
        if isinstance(error, DeclinedError):
            self.line(error.message)
            return
        self.line(f"Error: {self.addressed(error.message)}", "bold red")
        if error.hint:
            self.line(self.addressed(error.hint))

    def fail(self, error: TpuctlError) -> None:
        self.progress.pause()
        if self.verbose:
            self.line("".join(traceback.format_exception(error)).rstrip())
        self.note_failure(error)
        self.show(error)
        if error.aftermath:
            self.line(error.aftermath, "" if error.billing is False else "bold yellow")

        with contextlib.suppress(OSError):
            self.result({**self.findings, "error": error.to_json(), "sandbox": self.sandbox}, None)


def speed_up_imports() -> None:
    """Tune the interpreter. It is for tpuctl's own processes only, never a program that imports it."""
    # Imports make many objects and no garbage. Looking through them took a fifth of a short command.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    # An optional part of Google's library, which would load all of aiohttp wherever that is installed.
    sys.modules["google.api_core.operations_v1.transports.rest_asyncio"] = None  # type: ignore[assignment]


def raise_on_signals() -> None:
    """Make SIGTERM and a closed terminal unwind as Ctrl-C does."""

    def terminate(*_: object) -> None:
        raise Terminated

    def hang_up(*_: object) -> None:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # both the kernel and the shell send one
        raise Hangup

    signal.signal(signal.SIGTERM, terminate)
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # nohup
        signal.signal(signal.SIGHUP, hang_up)


@contextlib.contextmanager
def open_session(as_json: bool, verbose: bool) -> Iterator[Session]:
    """Run a command, and turn its failure into a message and an exit code."""
    current = Session(as_json, verbose)
    try:
        yield current
    except typer.Exit:
        raise
    except BrokenPipeError:  # `tpuctl logs | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if current.failure_code:  # the command whose status it passes on was cut short
            raise typer.Exit(128 + signal.SIGPIPE) from None
    except BaseException as cause:
        error = as_error(cause)
        current.fail(error)
        try:
            sys.stdout.flush()
        except OSError:  # or Python would try again at its exit, and change the status
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise typer.Exit(
            error.exit_code if error.exit_code > 128 else current.failure_code or error.exit_code
        ) from None
    finally:
        current.close()


def with_session(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command --json and --verbose, and run it with a `Session` as its first argument."""

    def shared(
        ctx: typer.Context, as_json: options.Json = False, verbose: options.Verbose = False
    ) -> None: ...

    @functools.wraps(command, assigned=("__name__", "__doc__"))
    def run(ctx: typer.Context, as_json: bool, verbose: bool, **arguments: object) -> None:
        with open_session(as_json, verbose) as session:
            session.trailing = ctx.meta.get(TRAILING, [])
            command(session, **arguments)

    # Typer reads a command's options from its signature and its annotations.
    context, *switches = inspect.signature(shared).parameters.values()
    _, *own = inspect.signature(command).parameters.values()
    parameters = [context, *own, *switches]
    vars(run)["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
