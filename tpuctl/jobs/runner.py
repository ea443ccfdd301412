"""Runs on the VM, in the job's environment: imports a function by name, calls it, and saves how that ended.

It also plays `tpuctl` there, which the function's module imports and the environment does not have.
"""

import contextlib
import functools
import importlib
import os
import pickle
import reprlib
import sys
import traceback
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).absolute().parent
_importing = True


def _remote(**_: object) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if _importing:
                raise RuntimeError(
                    'a remote function is called at import: put that under `if __name__ == "__main__":`'
                )
            return function(*args, **kwargs)

        vars(call)["local"] = function
        return call

    return decorate


def _pickled(value: object) -> bytes | None:
    with contextlib.suppress(Exception):
        return pickle.dumps(value, protocol=4)
    return None


def main(module_name: str, function_name: str) -> int:
    global _importing
    stand_in = sys.modules["tpuctl"] = types.ModuleType("tpuctl")
    vars(stand_in).update(remote=_remote, Error=RuntimeError, RemoteError=RuntimeError)
    sys.path[0] = os.getcwd()
    ours, failure = sys.modules["__main__"], None
    try:
        module = importlib.import_module(module_name)
        _importing = False
        sys.modules["__main__"] = module  # where the caller's own classes are
        try:
            args, kwargs = pickle.loads((FOLDER / "arguments.pickle").read_bytes())
        finally:
            sys.modules["__main__"] = ours
        value = getattr(module, function_name)(*args, **kwargs)
        data = pickle.dumps(value, protocol=4)
        text = reprlib.aRepr.repr(value) if len(data) > 100_000 else repr(value)
    except BaseException as error:
        failure = text = traceback.format_exc()
        data = _pickled(error) or b""
    outcome = {"module": module_name, "data": data, "traceback": failure}
    (FOLDER / "result.pickle").write_bytes(pickle.dumps(outcome, protocol=4))
    (FOLDER / "result.txt").write_text(text, encoding="utf-8", errors="replace")
    return 1 if failure else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
