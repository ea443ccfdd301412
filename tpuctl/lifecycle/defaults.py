"""What tpuctl chooses where a recipe is silent: vLLM's version, the parallelism and the context."""

import re

from tpuctl.engines import vllm
from tpuctl.lifecycle.pins import Pins
from tpuctl.lifecycle.plan import Plan
from tpuctl.preflight import sizing
from tpuctl.preflight.model_facts import ModelFacts
from tpuctl.recipe import accelerators
from tpuctl.recipe.install import Install
from tpuctl.recipe.serve import Server
from tpuctl.recipe.server_args import Args


def version(install: Install, pins: Pins) -> str:
    ours = vllm.PINNED_IMAGE_VERSION if install.method == "docker" else vllm.PINNED_VERSION
    return install.version or str(pins.keep("version", install.method, ours))


def python(install: Install, pins: Pins) -> str:
    return install.python or str(pins.keep("python", None, vllm.PYTHON))


def image(install: Install, pins: Pins) -> str:
    return install.image or f"{vllm.IMAGE}:v{version(install, pins)}"


def certain_version(install: Install, pins: Pins) -> str | None:
    """None where the recipe may get any vLLM."""
    if install.method == "docker":
        tagged = re.fullmatch(rf"(?:.*/)?{vllm.IMAGE}:v(\d[\d.]*)(?:@.*)?", image(install, pins))
        found = tagged[1] if tagged else None
    else:
        found = version(install, pins) if install.method == "pip" else None
    additions = " ".join([*install.packages, install.setup.runtime or ""])
    return None if "vllm" in additions.lower() else found


def server_args(plan: Plan, server: Server, facts: ModelFacts | None, devices_seen: int = 1) -> Args:
    shape = accelerators.lookup(plan.recipe.tpu.type)
    devices, hbm_gib = (shape.devices_per_host, shape.family.hbm_gib) if shape else (devices_seen, None)
    chosen = sizing.default_args(server.args, facts, devices, hbm_gib, shape.hosts if shape else 1)
    pinned: Args = plan.pins.keep(*_args_pin(plan, server), chosen)
    return pinned


def planned_args(plan: Plan, server: Server) -> Args | None:
    """None where they have to wait for what the VM finds."""
    facts = plan.facts_of(server)
    if facts and accelerators.lookup(plan.recipe.tpu.type):
        return server_args(plan, server, facts)
    pinned: Args | None = plan.pins.get(*_args_pin(plan, server))
    return pinned


def _args_pin(plan: Plan, server: Server) -> tuple[str, list[object]]:
    stated = [server.args.get(name) for name in sizing.DEPENDS_ON]
    return f"args:{server.served_name}", [server.model, server.revision, plan.recipe.tpu.type, stated]
