"""The agent on a service's controller: passing requests to the tpuctl that is installed there.

That runs as a user of its own, so that it does not depend on who has logged in.
"""

import json
import os
import select
import subprocess
from pathlib import Path

from .layout import Layout, write_json
from .limits import ROOT_VARIABLE
from .machine import as_root
from .protocol import MARKER, AgentError, Json

LOOP_USER = "tpuctl-loop"
LOOP_UNIT = "tpuctl-loop"
PROXY_UNIT = "tpuctl-haproxy"
_UNITS = {"controller": LOOP_UNIT, "access": PROXY_UNIT}  # by the `--step` of their logs
_SAVED_LINES = 5000


def system_path(path: str) -> Path:
    return Path(os.environ.get(ROOT_VARIABLE, "/"), path)


def program() -> Path:
    return system_path("opt/tpuctl/run")


def privileged(argv: list[str]) -> list[str]:
    return as_root(argv) or argv


def ask(layout: Layout, request: Json) -> Json:
    if not program().exists():
        return {}
    verb = request["verb"]
    details = dict(request["details"])
    archive = layout.root / details.pop("archive") if "archive" in details else None
    reply = _call(verb, details, archive)
    if "problem" in reply:
        return reply
    if "port" in reply:
        write_json(layout.front, reply["port"], durable=False)
    if verb == "set":
        _run(["systemctl", "start", PROXY_UNIT, LOOP_UNIT])
    if verb == "stop":
        _run(["systemctl", "disable", "--now", LOOP_UNIT])
        return _call("requests", {})
    if verb == "saved_logs":
        reply["logs"]["controller.log"] = _run(_journal(LOOP_UNIT, _SAVED_LINES, follow=False))
    return reply


def logs(layout: Layout, request: Json) -> None:
    """Stream a log until it ends or the caller hangs up."""
    details = request["details"]
    if not program().exists():
        raise AgentError("The controller is not set up.", "Look with: tpuctl logs <id> --step install")
    if unit := _UNITS.get(details["step"]):
        os.write(1, MARKER + b"{}\n")
        process = subprocess.Popen(
            privileged(_journal(unit, details["tail"], details["follow"])), stdin=subprocess.PIPE
        )
    else:
        process = subprocess.Popen(_as_the_loop(), stdin=subprocess.PIPE)
        assert process.stdin
        process.stdin.write(_line("logs", details))
        process.stdin.flush()
    # Stdin becomes readable when the caller hangs up.
    while process.poll() is None and not select.select([0], [], [], 0.2)[0]:
        pass
    if process.poll() is None:
        subprocess.run(privileged(["sh", "-c", 'kill "$0"', str(process.pid)]), capture_output=True)


def _journal(unit: str, tail: int | None, follow: bool) -> list[str]:
    lines = "all" if tail is None else tail
    return [
        "journalctl",
        f"--unit={unit}",
        "--output=cat",
        f"--lines={lines}",
        *(["--follow"] if follow else []),
    ]


def _as_the_loop() -> list[str]:
    argv = [str(program()), "ask"]
    return as_root(["runuser", "--user", LOOP_USER, "--", *argv]) or argv


def _line(verb: str, details: Json) -> bytes:
    return json.dumps({"verb": verb, "details": details}).encode() + b"\n"


def _call(verb: str, details: Json, archive: Path | None = None) -> Json:
    pipe = subprocess.PIPE
    with subprocess.Popen(_as_the_loop(), stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT) as process:
        assert process.stdin
        process.stdin.write(_line(verb, details))
        if archive:
            with archive.open("rb") as file:
                while data := file.read(1 << 20):
                    process.stdin.write(data)
            archive.unlink()
        output = process.communicate()[0]
    if MARKER not in output:
        last = output.decode(errors="replace").strip()[-500:]
        raise AgentError(
            f"tpuctl does not start on the controller: {last}", "`tpuctl up <id>` installs it again."
        )
    return dict(json.loads(output.partition(MARKER)[2].partition(b"\n")[0]))


def _run(argv: list[str]) -> str:
    done = subprocess.run(
        privileged(argv), stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        raise AgentError(f"`{' '.join(argv)}` failed on the controller: {done.stderr.strip()[-500:]}")
    return done.stdout
