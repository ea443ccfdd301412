"""The engine for each value of `serve.engine`, which is its module's name with hyphens."""

import importlib
import pkgutil

from tpuctl import engines
from tpuctl.engines.base import Engine

_MODULES = {
    found.name.replace("_", "-"): importlib.import_module(f"{engines.__name__}.{found.name}")
    for found in pkgutil.iter_modules(engines.__path__)
    if found.name not in ("base", "registry")
}
ENGINES: dict[str, Engine] = {name: module.ENGINE for name, module in _MODULES.items()}
