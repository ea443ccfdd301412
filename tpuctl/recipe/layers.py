"""Combining what was typed: defaults.yaml under the recipe, and `--set` over it."""

import contextlib
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tpuctl.errors import RecipeError, UsageError
from tpuctl.recipe import tree
from tpuctl.recipe.accelerators import is_the_usual_shape, normalise_type
from tpuctl.recipe.serve import adopt_flags, adopt_revision
from tpuctl.recipe.server_args import normalise_args, normalise_flag, split_launch_line
from tpuctl.recipe.tree import Bare, Section, is_null
from tpuctl.recipe.values import as_list, as_local_source

# Here `--set` takes the value exactly as typed, whatever YAML would make of it.
_VERBATIM = (["env"], ["tpu", "labels"], ["install", "setup"])
_WITH_DOTS = [["bench", part] for part in ("sweep", "targets", "at_least", "at_most")]  # as in p99.9_ttft
_FOR_AN_EXISTING_TPU = {"tpu": ("project", "zones"), "limits": ("ready",)}


def tidy(recipe: dict[str, Any]) -> list[str]:
    """Rewrite each part that can be typed in several ways. Return the problems that this would hide."""
    problems = []
    tpu = recipe.get("tpu")
    if isinstance(tpu, Section) and "zone" in tpu:
        if "zones" in tpu:
            problems.append(f"{tpu.origins['zone']}: tpu.zone and tpu.zones are both set; keep one")
        tpu.put("zones", tpu.pop("zone"), tpu.origins["zone"])
    if isinstance(tpu, Section) and isinstance(tpu.get("topology"), str) and isinstance(tpu.get("type"), str):
        problems += _adopt_topology(tpu)
    if isinstance(tpu, dict) and not is_null(tpu.get("zones")):
        zones = tpu["zones"]
        tpu["zones"] = zones.split(",") if isinstance(zones, str) else as_list(zones)
    if isinstance(recipe.get("env"), list):
        problems += _env_as_a_mapping(recipe)
    if not is_null(recipe.get("serve")):
        recipe["serve"] = as_list(recipe["serve"])
        if len(recipe["serve"]) == 1 and isinstance(recipe["serve"][0], dict):  # `env` is for every server
            with contextlib.suppress(ValueError):
                _adopt_variables(recipe, recipe["serve"][0])
        for server in recipe["serve"]:
            if isinstance(server, dict):
                with contextlib.suppress(ValueError):
                    server["args"] = normalise_args(server.get("args"))
                    adopt_flags(server)
                adopt_revision(server)
    return problems


def _adopt_topology(tpu: Section) -> list[str]:
    """Take a generation and a topology, as gcloud does, for the type of that size. Return the problems."""
    generation, _, size = tpu["type"].strip().lower().removeprefix("tpu-").partition("-")
    origin = tpu.origins["topology"]
    if not is_the_usual_shape(tpu["topology"]):
        return []  # it stays, and is refused: the type alone would get another
    topology = tpu.pop("topology")
    try:
        sized = normalise_type(f"{generation}-{topology}")
        if size[:1].isdigit() and normalise_type(tpu["type"]) != sized:
            return [f"{origin}: a topology of {topology} is a {sized}, and tpu.type is {tpu['type']}"]
    except ValueError:
        return [f"{origin}: no {generation} has the topology {topology}; write a type such as v6e-4 alone"]
    tpu.put("type", sized, tpu.origins["type"])
    return []


def _env_as_a_mapping(recipe: dict[str, Any]) -> list[str]:
    """Take `env` as Docker or Kubernetes lists it. Return the problems."""
    origin = getattr(recipe, "origins", {}).get("env")
    env = Section()
    problems = []
    for item in recipe["env"]:
        if isinstance(item, dict) and item.keys() == {"name", "value"} and isinstance(item["name"], str):
            name, value = item["name"], item["value"]
        elif isinstance(item, str) and "=" in item:
            name, value = item.split("=", 1)
        else:
            problems.append(
                f"{origin}: each item of env is NAME=value; `secrets` passes on a variable of yours"
            )
            continue
        if name in env:
            problems.append(f"{origin}: env sets {name} twice; keep one")
        env.put(name, value, origin)
    recipe["env"] = env
    return problems


def _adopt_variables(recipe: dict[str, Any], server: dict[str, Any]) -> None:
    """Move what a pasted line sets before its program to `env`. One that disagrees is refused later."""
    line = server.get("args")
    env = Section() if is_null(recipe.get("env")) else recipe["env"]
    if not (isinstance(line, str) and isinstance(env, dict)):
        return
    variables, words = split_launch_line(line)
    if variables and all(env.get(name, value) == value for name, value in variables.items()):
        origin = getattr(server, "origins", {}).get("args")
        for name, value in variables.items():
            _put(env, name, value, origin)
        _put(recipe, "env", env, origin)
        server["args"] = shlex.join(words)


def fill_defaults(recipe: dict[str, Any], defaults: dict[str, Any], sets: Sequence[str] = ()) -> None:
    """Add the defaults that the recipe lacks. `sets` are read only to see if they name an existing TPU."""
    is_borrowed = _is_borrowed(recipe, sets)
    for key, default in defaults.items():
        # A company's network and limits are for new TPUs. Stated in the recipe itself, they are refused.
        if is_borrowed and key in _FOR_AN_EXISTING_TPU and isinstance(default, dict):
            default = {name: value for name, value in default.items() if name in _FOR_AN_EXISTING_TPU[key]}
        if key == "via":
            recipe.setdefault(key, default)
        elif key == "serve" and isinstance(default, list):
            # Defaults for servers must not turn a bare TPU into a server.
            servers = recipe[key] if isinstance(recipe.get(key), list) else []
            for server in servers:
                if isinstance(server, dict) and default and isinstance(default[0], dict):
                    fill_defaults(server, default[0])
        elif key not in recipe:
            _put(recipe, key, default, getattr(defaults, "origins", {}).get(key))
        elif isinstance(recipe[key], dict) and isinstance(default, dict):
            fill_defaults(recipe[key], default)


def _is_borrowed(recipe: dict[str, Any], sets: Sequence[str]) -> bool:
    trial = {"tpu": dict(tpu) if isinstance(tpu := recipe.get("tpu"), dict) else {}}
    for assignment in sets:
        if assignment.partition("=")[0].strip() in ("tpu", "tpu.existing"):
            apply_set(trial, assignment)
    return isinstance(trial["tpu"], dict) and not is_null(trial["tpu"].get("existing"))


def apply_set(recipe: dict[str, Any], assignment: str) -> None:
    """Apply one `--set KEY=VALUE`. An empty value unsets a field."""
    key, equals, text = assignment.partition("=")
    path = key.strip().split(".")
    if not equals or not all(path):
        raise UsageError(f"--set {key} is not KEY=VALUE.", "Example: --set serve.args.max-num-seqs=64")
    origin = f"--set {key}"
    if path == ["tpu", "zone"]:
        path = ["tpu", "zones"]
    if path[:2] in _WITH_DOTS and path[2:3] != ["percentiles"] and len(path) > 3:
        path = [*path[:2], ".".join(path[2:])]
    verbatim = path[:-1] in _VERBATIM
    value = text if verbatim else _typed_value(text, origin)
    if path[0] == "serve" and len(path) > 1:
        _set_in_server(recipe, path[1:], value, origin)
    else:
        set_path(recipe, path, value, origin)
    if problems := [*getattr(value, "problems", []), *tidy(recipe)]:
        raise RecipeError(problems[0])


def set_path(section: dict[str, Any], path: list[str], value: Any, origin: str) -> None:
    parent: Any = section
    for depth, key in enumerate(path):
        if isinstance(parent, list) and key.isdecimal() and int(key) < len(parent):
            if depth == len(path) - 1:
                parent[int(key)] = value
                getattr(parent, "origins", {})[int(key)] = origin
            parent = parent[int(key)]
        elif not isinstance(parent, dict):
            raise UsageError(f"{origin}: {'.'.join(path[:depth])} has no part called {key}.")
        elif depth == len(path) - 1:
            _put(parent, key, value, origin)
        else:
            if is_null(parent.get(key)):
                _put(parent, key, Section(), origin)
            parent = parent[key]


def _put(section: dict[str, Any], key: str, value: Any, origin: str | None) -> None:
    if isinstance(section, Section):
        section.put(key, value, origin)
    else:
        section[key] = value


def _typed_value(text: str, origin: str) -> Any:
    return tree.parse(text, origin) if text.startswith(("[", "{", '"', "'")) else Bare(text)


def _set_in_server(recipe: dict[str, Any], path: list[str], value: Any, origin: str) -> None:
    if is_null(recipe.get("serve")) or not recipe["serve"]:
        _put(recipe, "serve", [Section()], origin)
    servers = recipe["serve"]
    index = int(path.pop(0)) if path[0].isdecimal() and len(path) > 1 else 0
    if index >= len(servers) or not isinstance(servers[index], dict):
        raise UsageError(f"{origin}: the recipe has no server number {index}; the first is 0.")
    server = servers[index]
    if path[0] in ("model", "adapters") and isinstance(value, str):
        value = type(value)(as_local_source(value, Path.cwd()))  # as the shell completed it
    if path[0] == "adapters" and len(path) > 1:  # a name may have dots
        name = ".".join(path[1:])
        set_path(server, ["adapters", name], value, origin)
        if is_null(value):
            del server["adapters"][name]
    elif path[0] != "args" or len(path) == 1:
        set_path(server, path, value, origin)
    elif isinstance(args := server.setdefault("args", {}), dict):
        try:
            name, normal = normalise_flag(".".join(path[1:]), value)
        except ValueError as error:
            raise UsageError(f"{origin}: {error}.") from None
        if is_null(value):
            args.pop(name, None)
        else:
            args[name] = normal
        _put(server, "args", args, origin)
