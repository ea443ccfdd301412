"""tpuctl takes a recipe to a vLLM endpoint on a Cloud TPU, and runs Python on one.

The command line and the names below are the public interface. Every submodule is private.
"""

from tpuctl.api import BatchResult, Deployment, Job, RemoteFunction, attach, batch, connect, remote, up
from tpuctl.errors import RemoteError
from tpuctl.errors import TpuctlError as Error
from tpuctl.events import Event
from tpuctl.version import __version__

__all__ = [
    "BatchResult",
    "Deployment",
    "Error",
    "Event",
    "Job",
    "RemoteError",
    "RemoteFunction",
    "__version__",
    "attach",
    "batch",
    "connect",
    "remote",
    "up",
]
