"""The parallelism and context length that a recipe leaves to tpuctl."""

from tpuctl.preflight import memory
from tpuctl.preflight.model_facts import ModelFacts
from tpuctl.recipe.server_args import Args

# Compile time and kernel memory grow with the context, and a first start should work.
LONGEST_DEFAULT_CONTEXT = 8192
_UNKNOWN_MODEL_CONTEXT = 2048
_CONTEXT_STEP = 256
_MARGIN = 0.9
DEPENDS_ON = (
    "tensor-parallel-size", "pipeline-parallel-size", "data-parallel-size",
    "max-model-len", "gpu-memory-utilization", "dtype", "kv-cache-dtype", "quantization",
)  # fmt: skip


def default_args(
    args: Args, facts: ModelFacts | None, devices: int, hbm_gib: float | None, hosts: int = 1
) -> Args:
    """Values for the flags that `args` lacks. `devices` are one host's, and `hbm_gib` is one device's."""
    defaults: Args = {}
    # Across hosts, upstream's tests pass only for a pipeline with one stage on each.
    within_a_host = memory.degree(args, "tensor") * memory.degree(args, "data") <= devices
    if hosts > 1 and within_a_host and "pipeline-parallel-size" not in args:
        defaults["pipeline-parallel-size"] = hosts
    if "tensor-parallel-size" not in args:
        defaults["tensor-parallel-size"] = tensor_parallel_sizes(
            {**defaults, **args}, facts, devices * hosts
        )[-1]
    if "max-model-len" not in args:
        context = usual_context(facts)
        if facts and hbm_gib:
            context = min(context, longest_context(memory.budget(facts, {**defaults, **args}, hbm_gib)))
        defaults["max-model-len"] = max(context, min(usual_context(facts), _CONTEXT_STEP))
    return defaults


def tensor_parallel_sizes(args: Args, facts: ModelFacts | None, devices: int) -> list[int]:
    """Those that the model and the other kinds of parallelism allow, the largest last."""
    available = max(devices // (memory.degree(args, "pipeline") * memory.degree(args, "data")), 1)
    return [n for n in range(1, available + 1) if available % n == 0 and (not facts or facts.splits_over(n))]


def usual_context(facts: ModelFacts | None) -> int:
    return min((facts and facts.positions) or _UNKNOWN_MODEL_CONTEXT, LONGEST_DEFAULT_CONTEXT)


def longest_context(budget: memory.Budget, margin: float = _MARGIN) -> int:
    """In whole blocks of the largest size that vLLM uses, less the one that it keeps for itself."""
    return max(int(budget.tokens * margin) // _CONTEXT_STEP - 1, 0) * _CONTEXT_STEP
