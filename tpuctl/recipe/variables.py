"""Shell variables that were left in a recipe, where nothing expands them.

The recipe's models do not check this, so that a stored recipe always opens.
"""

import os
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tpuctl.recipe.values import LOCAL, leftover_variable

Location = tuple[int | str, ...]

_SHELL = ("install.setup.host", "install.setup.runtime", "serve.command", "ssh.via.command")
_LOCAL_PATHS = ("install.files.from", "ssh.key_file", "bench.prompts")
_REQUIREMENTS = ("install.packages", "install.find_links", "install.constraints", "install.overrides")
_FREE_TEXT = ("serve.args", "bench.args", "bench.sweep")
_ON_THE_VM = ("HOME", "USER", "PATH", "PWD", "TMPDIR", "HOSTNAME", "PROJECT_ROOT")  # the last is uv's

# In the middle of a word only capitals count: pa$word and Ca$H are text.
_VARIABLE = re.compile(
    r"(?<!\\)\$(?:\{\w[^}]{0,200}\}|\([a-z][^)]{0,80}\)?|[A-Z_][A-Z0-9_]+\b)|(?<![\w\\$])\$[A-Za-z_]\w*"
)
_WITH_A_DEFAULT = re.compile(r"(?<![\\$])\$\{[A-Z_][A-Z0-9_]*:?[-=?+][^}]*\}")
_BRACED = re.compile(r"\$\{([A-Z_][A-Z0-9_]*)\}")


@dataclass(frozen=True)
class Leftover:
    location: Location
    variable: str
    text: str  # that holds it

    @property
    def identity(self) -> tuple[str, str]:
        """A key for this leftover that stays the same when its text moves within a list."""
        return _field(self.location), self.text


def leftovers(recipe: dict[str, Any]) -> list[Leftover]:
    """Return the variables in a normalised recipe that were surely meant to be expanded."""
    secrets = [one["name"] if isinstance(one, dict) else one for one in recipe.get("secrets", [])]
    defined = {*_ON_THE_VM, *recipe.get("env", {}), *secrets}
    return [
        Leftover(location, variable, text)
        for location, text in _texts(recipe, ())
        if (variable := _leftover_at(location, text, recipe, defined))
    ]


def doubts(recipe: dict[str, Any]) -> list[str]:
    """Return warnings of variables that are set to another's name, which some programs expand themselves."""
    assignments = {f"env.{name}": value for name, value in recipe["env"].items()}
    for location, text in _texts(recipe, ()):
        if _field(location) in ("install.docker_args", "serve.launcher") and (pair := _assignment(text)):
            assignments[f"{pair[0]} in {_field(location)}"] = pair[1]
    return [
        f"{place} holds {variable}, which tpuctl passes on as it is. If you meant its value, write that."
        for place, value in assignments.items()
        if leftover_variable(value) and (variable := _first(value)) and variable.isupper()
    ]


def _leftover_at(location: Location, text: str, recipe: dict[str, Any], defined: set[str]) -> str | None:
    field = _field(location)
    if "$" not in text or field in _SHELL:
        return None
    if location[0] == "env":
        return _in_a_value(str(location[1]), text, defined)
    if field.startswith(_FREE_TEXT):
        is_a_command = re.fullmatch(r"\$\([^()]*\)", text)
        return leftover_variable(text) or (_first(text) if is_a_command else None)
    if field in ("install.docker_args", "serve.launcher"):
        return _in_a_word(text, _at(recipe, location[:-1])[: int(location[-1])], defined)
    if field in _REQUIREMENTS:  # pip and uv expand ${NAME}, which is how a private URL gets its token
        return _first(_BRACED.sub(lambda found: "x" if found[1] in defined else found[0], text))
    is_a_local_model = text.startswith(LOCAL) and field.startswith("serve.")
    if (is_a_local_model or field in _LOCAL_PATHS) and os.path.exists(text.removeprefix(LOCAL)):
        return None
    if field == "install.files.to":  # which is the local file's name unless it is given
        return _first(text.removesuffix(posixpath.basename(_at(recipe, location[:-1])["from"])))
    if field == "install.image":  # no reference has a dollar sign, whatever follows it
        return _first(text[text.index("$") :])
    return _first(text)


def _in_a_word(word: str, before: list[str], defined: set[str]) -> str | None:
    """Return the leftover in one word of a command line."""
    has_a_script = any(re.fullmatch(r"-[a-z]*c|-S", earlier) for earlier in before)
    if has_a_script and not before[0].startswith("-"):  # as in sh -c, which gets all that follows
        return None
    if word.startswith("--health-cmd=") or before[-1:] == ["--health-cmd"]:
        return None
    is_a_variable = word.startswith(("--env=", "--label=")) or not word.startswith("-")
    if is_a_variable and before[-1:] != ["--mount"] and (pair := _assignment(word)):
        return _in_a_value(*pair, defined)
    return _first(word)


def _in_a_value(name: str, value: str, defined: set[str]) -> str | None:
    """Return the leftover in a variable's value: only the forms by which a launch file passes one in.

    Any other could be a password or a template, or be expanded by the program that reads it.
    """
    if value in (f"${name}", f"${{{name}}}"):
        return value
    if (whole := _BRACED.fullmatch(value)) and whole[1] not in defined:
        return value
    found = _WITH_A_DEFAULT.search(value)
    is_prose = re.search(r"\s", _WITH_A_DEFAULT.sub("", value))
    return found[0] if found and not is_prose else None


def _assignment(word: str) -> tuple[str, str] | None:
    found = re.fullmatch(r"(?:--env=|--label=)?([A-Za-z_][\w.-]*)=(.*)", word, re.DOTALL)
    return (found[1], found[2]) if found else None


def _first(text: str) -> str | None:
    found = _VARIABLE.search(text)
    return found[0] if found else None


def _field(location: Location) -> str:
    return ".".join(part for part in location if isinstance(part, str))


def _at(value: Any, location: Location) -> Any:
    for part in location:
        value = value[part]
    return value


def _texts(value: Any, location: Location) -> Iterator[tuple[Location, str]]:
    if isinstance(value, str):
        yield location, value
    elif isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for key, item in items:
            yield from _texts(item, (*location, key))
