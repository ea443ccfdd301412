"""vLLM's parsers of tool calls and of reasoning: which there are, and which a model's family needs."""

import difflib
import functools
import re
from collections.abc import Mapping
from importlib import resources

from tpuctl.preflight.check import Check
from tpuctl.preflight.model_facts import ModelFacts
from tpuctl.recipe.server_args import Args

TOOLS = "tool-call-parser"
REASONING = "reasoning-parser"
AUTO_CHOICE = "enable-auto-tool-choice"
_PLUGINS = {TOOLS: "tool-parser-plugin", REASONING: "reasoning-parser-plugin"}
# The first that matches counts: a pattern of the family, of the chat template, and of the name if there is
# no template to read. A fine-tune's template says more than its architecture does.
_TOOL_PARSERS = (
    ("gptoss", "", "", "openai"),
    ("glm4moelite", "<arg_key>", "", "glm47"),
    ("glm4v?moe", "<tool_call>{{-? *tc.name *-?}}{%", r"glm-(4\.7|5)", "glm47"),
    ("glm4v?moe", "<arg_key>", "", "glm45"),
    ("gemma4", "tool", "", "gemma4"),
    ("llama4", "tool", "instruct", "llama4_pythonic"),
    ("", "tool_calls_section_begin", "kimi-k2", "kimi_k2"),
    ("minimaxm2", "tool", "", "minimax_m2"),
    ("", "<parameter=", r"qwen3-coder|qwen3\.[5-9]", "qwen3_xml"),
    ("", r"\[TOOL_CALLS\]", "(devs|magis|minis)tral|mistral-(small|large|nemo)|instruct-v0.3", "mistral"),
    ("deepseekv3", "tool.calls.begin(?!.*```json)", r"deepseek-v3\.1", "deepseek_v31"),
    ("granitemoehybrid", "<tool_call>", "granite-4", "granite4"),
    ("", "<tool_call>", r"qwen2\.5.*instruct|qwq|qwen3|hermes", "hermes"),
    ("qwen3", "<tool_call>", "", "hermes"),
    ("llama", "ipython", r"llama-3\.[123].*instruct", "llama3_json"),
)
# A parser takes an answer with no end of thought for all thought, so a model that never thinks gets none.
_THINKS = r"enable_thinking|add_generation_prompt(?!.*add_generation_prompt).*<think>"
_REASONING_PARSERS = (
    ("gptoss", "", "", "openai_gptoss"),
    ("glm4v?moe", _THINKS, "", "glm45"),
    ("gemma4", _THINKS, "", "gemma4"),
    ("minimaxm2", _THINKS, "", "minimax_m2"),
    ("", "tool_calls_section_begin.*<think>|<think>.*tool_calls_section_begin", "kimi-k2.*think", "kimi_k2"),
    ("deepseekv3", r"\bthinking\b", r"deepseek-v3\.1", "deepseek_v3"),
    ("", "\uff5cAssistant\uff5c.*</think>", "deepseek-r1|qwq", "deepseek_r1"),
    ("qwen3", _THINKS, "^(?!.*(instruct|coder|base))", "qwen3"),
    ("qwen2", _THINKS, "qwq", "deepseek_r1"),
)


@functools.cache
def known(version: str) -> Mapping[str, list[str]]:
    """Return the parsers of a vLLM version, by the flag that names one."""
    text = (resources.files("tpuctl.preflight") / "vllm_parsers" / f"{version}.txt").read_text()
    return {flag: names for flag, *names in map(str.split, text.splitlines())}


def flags_for(name: str, facts: ModelFacts | None, template: str | None) -> Args:
    """Return the flags that parse a model's tool calls and reasoning. `template` is its chat template."""
    family = " ".join([*facts.architectures, facts.model_type]).lower().replace("_", "") if facts else ""

    def first_of(rules: tuple[tuple[str, str, str, str], ...]) -> str | None:
        for of_the_family, in_the_template, in_the_name, parser in rules:
            found = (
                re.search(in_the_template, template, re.DOTALL)
                if template
                else re.search(in_the_name, name.lower())
            )
            if found and re.search(of_the_family, family):
                return parser
        return None

    flags: Args = {}
    if tools := first_of(_TOOL_PARSERS):
        flags = {AUTO_CHOICE: True, TOOLS: tools}
    if reasoning := first_of(_REASONING_PARSERS):
        flags[REASONING] = reasoning
    return flags


def check(args: Args, version: str, may_have_plugins: bool) -> list[Check]:
    """Check the parsers that the flags name. vLLM does that only once it has been installed and started."""
    found = []
    for flag, names in known(version).items():
        name = args.get(flag)
        if not name or name in names or args.get(_PLUGINS[flag]):
            continue
        close = difflib.get_close_matches(str(name).lower(), names, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"It has: {', '.join(names)}."
        fault = Check("backend", "fail", f"vLLM {version} has no --{flag} called {name}.", hint)
        if flag == TOOLS and not args.get(AUTO_CHOICE):
            fault = fault.softened(f"it goes unused without --{AUTO_CHOICE}")
        found.append(fault.softened("unless a plugin adds it") if may_have_plugins and not close else fault)
    if args.get(TOOLS) and not args.get(AUTO_CHOICE) and "config" not in args:
        message = f"--{TOOLS} does nothing without --{AUTO_CHOICE}."
        found.append(Check("backend", "warning", message, f"Add --set serve.args.{AUTO_CHOICE}=true"))
    return found
