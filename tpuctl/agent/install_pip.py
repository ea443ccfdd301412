"""install.method: pip"""

from .environment import Environment
from .protocol import AgentError, Json, StepSpec
from .worker import Worker


def install(worker: Worker, step: StepSpec) -> Json:
    requirement = step["params"]["requirement"]
    environment = Environment(worker, step["params"])
    environment.create()
    environment.install_without_cuda(requirement, [requirement, *step["params"]["packages"]])
    if not environment.is_consistent():
        raise AgentError(
            "The installed packages conflict with each other.",
            "Change install.version or install.packages; the log names the conflict.",
        )
    return environment.finish(requirement)
