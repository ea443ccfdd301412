"""Runs where vLLM is installed: writes that version's files in preflight's vllm_flags and vllm_parsers."""

import sys
from pathlib import Path

from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager
from vllm.utils.argparse_utils import FlexibleArgumentParser

serve = ServeSubcommand().subparser_init(FlexibleArgumentParser().add_subparsers())
by_kind = {}
for action in serve._actions:
    names = [option[2:] for option in action.option_strings if option.startswith("--")]
    negated = [name for name in names if name.removeprefix("no-") != name and name[3:] in names]
    kind = {0: "toggle" if negated else "switch", None: "value"}.get(action.nargs, "other")
    by_kind.setdefault(kind, []).extend(name for name in names if name not in negated)
Path(sys.argv[1]).write_text(
    "".join(f"{kind} {' '.join(sorted(by_kind[kind]))}\n" for kind in sorted(by_kind))
)
managers = {"reasoning-parser": ReasoningParserManager, "tool-call-parser": ToolParserManager}
Path(sys.argv[2]).write_text(
    "".join(f"{flag} {' '.join(sorted(one.list_registered()))}\n" for flag, one in managers.items())
)
