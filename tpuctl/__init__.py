"""tpuctl takes a recipe to a vLLM endpoint on a Cloud TPU, and runs Python on one.

The command line and the names below are the public interface. Every submodule is private.
"""

from tpuctl.api import Deployment, Job, RemoteError, RemoteFunction, attach, remote, up
from tpuctl.errors import TpuctlError as Error

__version__ = "0.1.0"
__all__ = [
    "Deployment",
    "Error",
    "Job",
    "RemoteError",
    "RemoteFunction",
    "__version__",
    "attach",
    "remote",
    "up",
]
