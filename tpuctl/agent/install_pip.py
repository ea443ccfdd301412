"""install.method: pip"""

from .environment import Environment
from .protocol import AgentError, Json, StepSpec
from .worker import Worker


def install(worker: Worker, step: StepSpec) -> Json:
    wanted = [*step["params"]["requirements"], *step["params"]["packages"]]
    what = wanted[0] if wanted else "an empty environment"
    environment = Environment(worker, step["params"])
    environment.create()
    if wanted:
        environment.install_without_cuda(what, wanted)
    if not environment.is_consistent():
        raise AgentError(
            "The installed packages conflict with each other.",
            "Change install.version or install.packages; the log names the conflict.",
        )
    return environment.finish(what)
