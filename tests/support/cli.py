"""Running the real command, as a user would."""

import contextlib
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pexpect
import psutil
import yaml

from tests.support.tools import processes_under


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def error(self):
        return self.json["error"]


class Cli:
    def __init__(self, folder, **env):
        self.folder = folder
        self.home = folder / "tpuctl-home"
        self.env = {"TPUCTL_HOME": str(self.home), **env}
        self.program = [str(Path(sys.executable).with_name("tpuctl"))]
        self.transcript = ""

    def __call__(self, *args, code=0, env=None, stdin=""):
        done = subprocess.run(
            [*self.program, *map(str, args)], input=stdin, capture_output=True, text=True, **self._where(env)
        )
        self.transcript += done.stdout + done.stderr
        assert code in (None, done.returncode), f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
        assert "Unexpected" not in done.stderr or code is None
        return Result(done.returncode, done.stdout, done.stderr)

    def start(self, *args, env=None):
        pipe = subprocess.PIPE
        argv = [*self.program, *map(str, args)]
        return subprocess.Popen(
            argv, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, text=True, **self._where(env)
        )

    def on_terminal(self, *args, env=None):
        where = self._where({"TERM": "xterm-256color", **(env or {})})
        return pexpect.spawn(
            self.program[0], list(args), encoding="utf-8", timeout=120, dimensions=(40, 200), **where
        )

    def recipe(self, recipe, name="demo"):
        path = self.folder / f"{name}.yaml"
        path.write_text(recipe if isinstance(recipe, str) else yaml.safe_dump(recipe))
        return path

    def records(self):
        found = [json.loads(path.read_bytes()) for path in self.home.glob("deployments/*/record.json")]
        return sorted(found, key=lambda record: record["created_at"])

    def processes(self):
        return processes_under(self.folder)

    def end_processes(self, *variables):
        for process in processes_under(self.folder, *variables):
            with contextlib.suppress(psutil.Error):
                process.kill()

    def _where(self, env):
        return {"cwd": self.folder, "env": {**os.environ, **self.env, **(env or {})}}


def read_until(process, text):
    """Read a running command's stderr up to the line that holds the text."""
    seen = ""
    for line in process.stderr:
        seen += line
        if text in line:
            return seen
    raise AssertionError(f"never printed {text!r}:\n{seen}")
