"""Whether a model fits a TPU: its parallelism, its context, HBM and the disk."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from tpuctl.preflight import memory, sizing
from tpuctl.preflight.backends import Backend
from tpuctl.preflight.check import Check
from tpuctl.preflight.memory import GIB, gib
from tpuctl.preflight.model_facts import ModelFacts
from tpuctl.recipe import accelerators
from tpuctl.recipe.accelerators import Accelerator
from tpuctl.recipe.serve import Server
from tpuctl.recipe.server_args import Args

# With these, vLLM may not see the model or the memory that the sums are about.
_BEYOND_THE_SUMS = ("config", "hf-overrides", "hf-config-path", "num-gpu-blocks-override")
_SAFE_SHARE = 0.97  # of the usable memory: compiled programs and the runtime take some too
_ESTIMATE_SLACK = 0.75
_MOST_UTILISATION = 0.98
_BOOT_DISK_GIB = 100
_SYSTEM_GIB = 15
_INSTALL_GIB = 45
_FREE_ON_THE_BOOT_DISK = (_BOOT_DISK_GIB - _SYSTEM_GIB - _INSTALL_GIB) * GIB
_SHARE_OF_RAM = 0.75


@dataclass(frozen=True)
class Fit:
    server: Server
    facts: ModelFacts
    tpu: Accelerator
    args: Args  # with the defaults
    backend: Backend
    env: Mapping[str, str] = field(default_factory=dict)
    disk_is_sized: bool = False  # for the weights
    boot_disk_gib: int | None = None  # that the recipe states

    def checks(self, chip_hour: float | None) -> list[Check]:
        if memory.devices_used(self.args) > self.tpu.devices and not self.server.launcher:
            return [_too_few_devices(self.args, self.tpu)]
        if "config" in self.args:
            return [*self._beside_a_config_file(), self._disk()]
        parallelism = self._parallelism(chip_hour)
        found = [parallelism] if parallelism.status == "fail" else [parallelism, self._memory()]
        found += self._context()
        unread = [f"--{name}" for name in self.args if name.partition(".")[0] in _BEYOND_THE_SUMS]
        if unread := unread or (["serve.launcher"] if self.server.launcher else []):
            found = [check.softened(f"unless {unread[0]} changes that") for check in found]
        if not self.facts.heads:
            unknown = f"the heads and KV cache of {self.server.label}: its config.json omits them."
            found.append(Check.not_made("shape", unknown))
        return [*found, self._disk()]

    def _beside_a_config_file(self) -> list[Check]:
        """Check with the layout that suits the model best, since the file's own is not known."""
        stated = {name: value for name, value in self.args.items() if name != "config"}
        best = {**_default_args(self.facts, stated, self.tpu, self.env), **stated}
        found = replace(self, args=best).checks(None)
        return [check.softened("unless --config changes that") for check in found if check.status == "fail"]

    def _parallelism(self, chip_hour: float | None) -> Check:
        tensor = memory.degree(self.args, "tensor")
        facts = self.facts
        there = self.tpu.devices
        used = memory.devices_used(self.args)
        best = sizing.tensor_parallel_sizes(self.args, facts, there)[-1]
        hint = f"Remove tensor-parallel-size, and tpuctl uses {best}."
        if used > there:
            return _too_few_devices(self.args, self.tpu)
        if not facts.splits_over(tensor):
            heads = f"{facts.heads} attention heads" if facts.heads % tensor else f"{facts.kv_heads} KV heads"
            message = f"Tensor parallelism {tensor} does not divide the {heads} of {self.server.label}."
            return Check("parallelism", "fail", message, hint)
        if used == there:
            return Check("parallelism", "pass", f"Tensor parallelism {tensor}, on {used} of {there} devices.")
        idle_chips = (there - used) / self.tpu.family.devices_per_chip
        cost = f", at ${idle_chips * chip_hour:.2f} an hour" if chip_hour else ", and still billed"
        if memory.devices_of_a_stage(self.args) > tensor:
            hint = f"The sizes of all kinds of parallelism should multiply to {there}."
        elif best <= tensor:
            replicas = there // used * memory.degree(self.args, "data")
            flag = f"--set serve.args.data-parallel-size={replicas}"
            hint = f"Use a smaller TPU, or run {replicas} replicas: {flag}"
        return Check(
            "parallelism", "warning", f"{there - used} of {there} devices would sit unused{cost}.", hint
        )

    def _memory(self) -> Check:
        likely = memory.budget(self.facts, self.args, self.tpu.family.hbm_gib, self.env)
        # With no flag vLLM takes the model's own limit, and with `auto` whatever fits.
        unstated = None if "max-model-len" in self.args else self.facts.positions
        context = memory.context_length(self.args) or unstated or 1
        sums = (
            f"{gib(likely.weight_bytes)} of weights + {gib(context * likely.bytes_per_token)} of KV cache "
            f"({context:,} tokens x {likely.bytes_per_token / 1024:g} KiB) = {gib(likely.needs(context))}, "
            f"against {gib(likely.usable_bytes)} usable ({likely.devices} x {likely.hbm_gib:g} GiB x "
            f"{likely.utilisation:g})."
        )
        if _has_room(likely, context):
            room = f" The cache holds about {likely.tokens:,} tokens." if self.facts.heads else ""
            return Check("fit", "pass", sums + room)
        # Each doubt is settled in the recipe's favour before it is refused.
        share = _ESTIMATE_SLACK if not self.facts.counted else 1
        share = 0.4 if memory.quantises_while_loading(self.facts, self.args) else share
        best = replace(
            likely, hbm_gib=self.tpu.family.nominal_hbm_gib, weight_bytes=likely.weight_bytes * share
        )
        plain = self.facts.plain_cache and not any(name.startswith("additional-config") for name in self.args)
        if best.needs(context if plain else 0) > best.usable_bytes and not self.env.get(memory.REQUANTISE):
            message = f"{self.server.label} does not fit a {self.tpu.name}: {sums}"
            return Check("fit", "fail", message, self._remedies(likely, context))
        message = f"{self.server.label} may not fit a {self.tpu.name}: {sums}"
        return Check("fit", "warning", message, self._remedies(likely, context))

    def _remedies(self, budget: memory.Budget, context: int) -> str:
        found = []
        inside = replace(budget, utilisation=budget.utilisation * _SAFE_SHARE)
        shorter = min(sizing.longest_context(inside, margin=1), self.facts.longest or context)
        if context > shorter > 0:
            found.append(f"the longest context that would work: --set serve.args.max-model-len={shorter}")
        roomy = replace(budget, utilisation=_MOST_UTILISATION)
        if budget.utilisation < memory.DEFAULT_UTILISATION and _has_room(roomy, context):
            found.append(f"more of the memory: --set serve.args.gpu-memory-utilization={_MOST_UTILISATION}")
        by_experts = {**self.args, "enable-expert-parallel": True}
        if _has_room(memory.budget(self.facts, by_experts, budget.hbm_gib, self.env), context):
            found.append("whole experts on each device: --set serve.args.enable-expert-parallel=true")
        args = {name: value for name, value in self.server.args.items() if name != "tensor-parallel-size"}
        if self.tpu.share and (more := fewest_chips(self.facts, args, self.tpu, self.env)):
            return "Try " + "\nor ".join([*found, f"more chips: --set serve.chips={more}"])
        fitting = types_that_fit(self.facts, args, self.env)
        types = sorted(fitting, key=lambda t: (t.generation != self.tpu.generation, total_hbm(t)))
        unset = " --set serve.args.tensor-parallel-size=" if args != self.server.args else ""
        if types and types[0] == self.tpu:
            found.append(f"all of this TPU's chips:{unset}")
        elif types:
            found.append(f"the smallest TPU that would work: --set tpu.type={types[0].name}{unset}")
        if not found:
            return "No TPU up to a v6e-32 or a tpu7x-8 holds it. Use a quantised or a smaller model."
        return "Try " + "\nor ".join(found)

    def _context(self) -> list[Check]:
        context = memory.context_length(self.args)
        longest = self.facts.longest
        allowed = self.env.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "").strip().lower() in ("1", "true")
        if not (context and longest):
            return []
        unscaled = self.facts.positions or longest
        needs_yarn = self.facts.uses_yarn and unscaled < context <= longest
        if needs_yarn and not (self.backend.yarn_lengthens or allowed):
            message = (
                f"vLLM {self.backend.version} does not lengthen a context by YaRN's factor, "
                f"and is likely to refuse more than {unscaled:,} tokens."
            )
            return [Check("context", "warning", message, "Try --set env.VLLM_ALLOW_LONG_MAX_MODEL_LEN=1")]
        if context <= longest:
            return [Check("context", "pass", f"{context:,} tokens, of the model's {longest:,}.")]
        message = f"A context of {context:,} tokens is longer than the {longest:,} of {self.server.label}."
        hint = f"Try --set serve.args.max-model-len={longest}"
        return [Check("context", "warning" if allowed else "fail", message, hint)]

    def _disk(self) -> Check:
        """Check where the weights will be stored. The agent chooses the same way, from the real figures."""
        size = self.facts.download_bytes
        ram = self.tpu.host_ram_gb * 1e9
        weights = f"{gib(size)} of weights"
        if self.server.download_dir:
            return Check("disk", "pass", f"{weights} go to {self.server.download_dir}, or else to memory.")
        if self.boot_disk_gib and size > (self.boot_disk_gib - _SYSTEM_GIB - _INSTALL_GIB) * GIB:
            message = (
                f"{weights} do not fit tpu.boot_disk beside the install, so they go to memory if that can."
            )
            return Check("disk", "warning", message, "Leave tpu.boot_disk out, and it is sized for them.")
        if self.disk_is_sized:
            return Check("disk", "pass", f"The boot disk is sized for {weights}.")
        if size <= _FREE_ON_THE_BOOT_DISK:
            return Check("disk", "pass", f"{weights} fit the boot disk, beside the install or image.")
        if size < ram * _SHARE_OF_RAM:
            return Check("disk", "pass", f"{weights} go to memory, so a reboot fetches them again.")
        sure = size > max(ram * 0.8, _BOOT_DISK_GIB * GIB) and (self.facts.stored_bytes or self.facts.counted)
        disk = f"the {_BOOT_DISK_GIB} GiB boot disk beside the install"
        message = (
            f"{weights} {'do' if sure else 'may'} not fit {disk}, nor the VM's {ram / 1e9:.0f} GB of memory."
        )
        return Check(
            "disk", "fail" if sure else "warning", message, "Use a larger TPU, whose VM has more memory."
        )


def without_facts(server: Server, tpu: Accelerator) -> list[Check]:
    why = "its shape could not be read" if server.is_downloaded else "it is on the VM"
    hint = "Parallelism and context that the recipe leaves out are chosen on the VM."
    unchecked = Check.not_made("fit", f"that {server.label} fits: {why}.", hint)
    too_many = memory.devices_used(server.args) > tpu.devices
    return [_too_few_devices(server.args, tpu), unchecked] if too_many else [unchecked]


def _too_few_devices(args: Args, tpu: Accelerator) -> Check:
    used = memory.devices_used(args)
    there = tpu.devices
    hint = "Remove tensor-parallel-size, and tpuctl uses the largest that works."
    if memory.devices_of_a_stage(args) > memory.degree(args, "tensor"):
        hint = f"The sizes of all kinds of parallelism should multiply to {there}."
    elif used // memory.degree(args, "tensor") > there:
        hint = "Lower the data or pipeline parallelism."
    return Check(
        "parallelism", "fail", f"The parallelism needs {used} devices, and a {tpu.name} has {there}.", hint
    )


def types_that_fit(facts: ModelFacts, args: Args, env: Mapping[str, str]) -> list[Accelerator]:
    fitting = [tpu for tpu in accelerators.for_serving() if _fits(facts, args, tpu, env)]
    return [tpu for tpu in fitting if _has_room_for_weights(facts, tpu)]


def fewest_chips(facts: ModelFacts, args: Args, tpu: Accelerator, env: Mapping[str, str]) -> int | None:
    counts = [count for count in (1, 2, 4, 8) if count <= replace(tpu, share=None).chips]
    return next((count for count in counts if _fits(facts, args, replace(tpu, share=count), env)), None)


def _default_args(facts: ModelFacts, args: Args, tpu: Accelerator, env: Mapping[str, str]) -> Args:
    return sizing.default_args(args, facts, tpu.devices_per_host, tpu.family.hbm_gib, tpu.hosts, env)


def _fits(facts: ModelFacts, args: Args, tpu: Accelerator, env: Mapping[str, str]) -> bool:
    """Whether the model fits HBM with room to spare, at the stated context or else the usual one."""
    context = memory.context_length(args) or sizing.usual_context(facts)
    full = {**_default_args(facts, args, tpu, env), **args}
    budget = memory.budget(facts, full, tpu.family.hbm_gib, env)
    return memory.devices_used(full) <= tpu.devices and _has_room(budget, context)


def _has_room(budget: memory.Budget, context: int) -> bool:
    return budget.needs(context) <= budget.usable_bytes * _SAFE_SHARE


def _has_room_for_weights(facts: ModelFacts, tpu: Accelerator) -> bool:
    """Whether the VM has room for the weights. A type that only Compute Engine has gets a disk to suit."""
    room = max(_FREE_ON_THE_BOOT_DISK, tpu.host_ram_gb * 1e9 * _SHARE_OF_RAM)
    return not tpu.family.runtime or facts.download_bytes < room


def total_hbm(tpu: Accelerator) -> float:
    return tpu.devices * tpu.family.hbm_gib
