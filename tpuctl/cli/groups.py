"""How commands are found and listed."""

from typing import Any

import typer
from typer.core import TyperGroup

from tpuctl.cli.overview import EXAMPLES, GROUPS
from tpuctl.display import output
from tpuctl.errors import UsageError


class Commands(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if not args and not ctx.resilient_parsing:
            output.out(ctx.get_help())
            raise typer.Exit(UsageError.exit_code)
        return super().parse_args(ctx, args)

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        # `bench` takes a NAME, so `bench compare` cannot be an ordinary subcommand.
        joined = ["bench compare", *args[2:]] if args[:2] == ["bench", "compare"] else args
        name, command, rest = super().resolve_command(ctx, joined)
        example = EXAMPLES.get(f"{ctx.info_name} {name}" if ctx.parent else str(name))
        if command and example and example not in (command.epilog or ""):
            # \b keeps it on one line, to be copied.
            command.epilog = "\n\n".join(filter(None, [command.epilog, f"\b\nExample: {example}"]))
        return name, command, rest

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        """List them by job, and wrap each first sentence, which would be cut at the end of its line."""
        width = max(map(len, self.commands))
        for heading, names in ({"Commands": self.commands} if ctx.parent else GROUPS).items():
            rows = [(name.ljust(width), self.commands[name].get_short_help_str(limit=200)) for name in names]
            with formatter.section(heading):
                formatter.write_dl(rows)
