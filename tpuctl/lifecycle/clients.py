"""What a client of a deployment needs: its endpoint, and a local command run against it."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

from tpuctl.lifecycle.deployment import Deployment
from tpuctl.lifecycle.pins import Pins
from tpuctl.lifecycle.plan import model_pin
from tpuctl.recipe.loader import reload

PLACEHOLDER_KEY = "not-needed"
_GRACE_SECONDS = 2


def api_key(deployment: Deployment) -> str | None:
    return (
        os.environ.get("VLLM_API_KEY") if "VLLM_API_KEY" in deployment.record.effective["secrets"] else None
    )


def environment(deployment: Deployment, url: str | None) -> dict[str, str]:
    """The user's own OPENAI_API_KEY is replaced, so that it is never sent to the VM."""
    record = deployment.record
    found = {"TPUCTL_NAME": record.name}
    if url:
        server = reload(record.effective).serve[0]
        tokenizer = server.args.get("tokenizer")
        commit = None if tokenizer else (Pins(record.pins).get(*model_pin(server)) or {}).get("commit")
        direct = ",".join(
            filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "127.0.0.1"])
        )
        found |= {
            "OPENAI_BASE_URL": url,
            "OPENAI_API_BASE": url,
            "OPENAI_API_KEY": api_key(deployment) or PLACEHOLDER_KEY,
            "OPENAI_MODEL": server.served_name,
            "TPUCTL_MODEL": server.served_name,
            "TPUCTL_TOKENIZER": str(tokenizer or server.model),
            "TPUCTL_TOKENIZER_REVISION": commit or "main",
            "no_proxy": direct,
            "NO_PROXY": direct,
        }
    return found


def run(argv: Sequence[str], env: dict[str, str], output: IO[str], patient: bool) -> int:
    """The status as a shell would give it. `patient`: Ctrl-C is the command's own business."""
    with ThreadPoolExecutor(1) as pool:  # a signal that landed inside Popen would lose the process
        starting = pool.submit(subprocess.Popen, argv, env={**os.environ, **env}, stdout=output)
        try:
            status = _wait(starting.result(), patient)
        finally:
            for number in (signal.SIGTERM, signal.SIGKILL):
                starting.result().send_signal(number)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    starting.result().wait(_GRACE_SECONDS)
    return 128 - status if status < 0 else status


def _wait(process: "subprocess.Popen[Any]", patient: bool) -> int:
    while True:
        try:
            return process.wait()
        except KeyboardInterrupt as interrupt:
            if not (patient and type(interrupt) is KeyboardInterrupt and _has_the_terminal()):
                raise


def _has_the_terminal() -> bool:
    """If so, the command has had the same Ctrl-C."""
    with contextlib.suppress(OSError):
        return os.tcgetpgrp(0) == os.getpgrp()
    return False
