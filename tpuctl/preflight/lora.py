"""The flags and the variable with which vLLM serves adapters, and takes more while it runs."""

from collections.abc import Mapping

from tpuctl.preflight import memory
from tpuctl.preflight.adapters import NAME, RANKS
from tpuctl.preflight.check import Check
from tpuctl.preflight.needs import Needs
from tpuctl.recipe.server_args import Args

RUNTIME_SWITCH = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"
RANK_FLAG = "max-lora-rank"
USUAL_RANK = 16  # vLLM's default
_SLOTS = (2, 4)  # adapters in one batch. Each takes HBM, and more wait their turn


def room_for(ranks: list[int]) -> Args:
    """Return the sizes for adapters of these ranks."""
    rank = min(one for one in RANKS if one >= min(max([*ranks, USUAL_RANK]), RANKS[-1]))
    return {RANK_FLAG: rank, "max-loras": min(max(len(ranks), _SLOTS[0]), _SLOTS[1])}


def review(needs: Needs, ranks: Mapping[str, int], room: Args, may_change: bool) -> None:
    """Add what the adapters need, given by name with their ranks. `may_change`: `models load` applies."""
    stated = needs.stated_args
    if ranks and not stated.get("enable-lora"):
        needs.set_flag("enable-lora", True, "the recipe has adapters")
    needs.args |= {flag: value for flag, value in room.items() if flag not in stated}
    if "max-cpu-loras" in stated and "max-loras" not in stated:  # it may be below ours
        needs.args.pop("max-loras", None)
    most = stated.get(RANK_FLAG)
    for name, rank in ranks.items():
        if isinstance(most, int) and rank > most:
            message = f"The adapter {name} has rank {rank}, and --{RANK_FLAG} is {most}."
            needs.checks.append(Check(NAME, "fail", message, "Remove the flag, and tpuctl sets it."))
    # vLLM refuses the variable with several API processes, and starts one for each data-parallel engine.
    has_one_process = stated.get("api-server-count", memory.degree(stated, "data")) == 1
    is_on = ranks or stated.get("enable-lora")
    if is_on and may_change and has_one_process:
        needs.set_variable(RUNTIME_SWITCH, "1", "`tpuctl models` loads adapters through it")
