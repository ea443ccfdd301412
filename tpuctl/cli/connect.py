"""`tunnel`, `ssh` and `cp`."""

import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, BinaryIO

import typer
from typer.core import TyperCommand

from tpuctl.cli import options
from tpuctl.cli.session import TRAILING, Session, with_session
from tpuctl.errors import SshError, UsageError

if TYPE_CHECKING:
    from tpuctl.deployment.core.deployment import Deployment
    from tpuctl.deployment.hosts.vm import Hosts, Vm

OWN_FAILURE = 255


class TakesCommand(TyperCommand):
    """Keeps what follows `--` apart, which the parser would take for NAME."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        cut = args.index("--") if "--" in args else len(args)
        ctx.meta[TRAILING] = args[cut + 1 :]
        return super().parse_args(ctx, args[:cut])

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- ARGS...]" if self.name == "run" else "[-- CMD...]"]


@with_session
def tunnel(
    session: Session,
    name: options.Name = None,
    local_port: options.LocalPort = None,
    foreground: Annotated[
        bool, typer.Option("--foreground", help="Hold the tunnel here until Ctrl-C.")
    ] = False,
    stop: Annotated[bool, typer.Option("--stop", help="Stop the tunnel. The TPU goes on billing.")] = False,
) -> None:
    """Make sure that the tunnel is up, and print its URL."""
    from tpuctl.deployment.hosts import tunnel as tunnels
    from tpuctl.deployment.hosts.tunnel_keeper import keep
    from tpuctl.deployment.summary import summarise

    if stop and (foreground or local_port):
        raise UsageError("--stop takes no other option.")
    if foreground:
        session.refuse_json("--foreground")
    deployment = session.deployment(name)
    record = deployment.record
    if stop:
        session.say("The tunnel is stopped." if tunnels.stop(deployment) else "There was no tunnel.")
        session.result(summarise(deployment).to_json(), None)
        return
    deployment.require_wanted()
    tunnels.require_server(deployment)
    if record.state != "ready":
        session.warn(f"{record.name} was {record.state} when last seen, so the URL may not answer.")
    elif record.sandbox:
        session.say(f"A small stand-in model answers for {record.name}.")
    if foreground:
        keep(deployment, tunnels.take_over(deployment, local_port), lambda link: session.result({}, link.url))
    link = tunnels.ensure(deployment, local_port)
    session.result(summarise(deployment).to_json(), link.url)


@with_session
def ssh(
    session: Session,
    name: options.Name = None,
    terminal: Annotated[bool, typer.Option("--tty", "-t", help="Give the command a terminal.")] = False,
    config: Annotated[
        bool, typer.Option("--config", help="Print a block for ~/.ssh/config, for VS Code and rsync.")
    ] = False,
    worker: options.Worker = "0",
) -> None:
    """Open a shell on the VM, or run a command. Its words arrive unchanged; for pipes: -- sh -c '...'"""
    command: list[str] = session.trailing
    from tpuctl.deployment.hosts.vm import Hosts
    from tpuctl.ssh.terminal import run_attached

    session.failure_code = OWN_FAILURE if command else None
    if config:
        if command or terminal:
            raise UsageError("--config takes no command.")
        _print_config(session, session.deployment(name), worker)
        return
    if not command or terminal:
        session.refuse_json("an interactive shell")
    deployment = session.deployment(name)
    if deployment.record.sandbox and sys.stderr.isatty():
        session.say("The sandbox's VM is a folder on this machine, and commands run as you.")
    with Hosts(deployment) as hosts:
        output = sys.stderr.buffer if session.as_json else sys.stdout.buffer
        with_terminal = terminal or (not command and sys.stdin.isatty())
        if worker != "all":
            status = run_attached(
                hosts.chosen(worker)[0].connect_as_activity(), command or None, with_terminal, output
            )
        elif with_terminal or not command:
            raise UsageError("--worker all needs a command, and gives it no terminal.", "Give one after --.")
        else:
            status = _on_every_host(hosts, command, output)
    if status == 127 and len(command) == 1 and " " in command[0]:
        session.say("That was run as one word. For a shell line, use: tpuctl ssh <id> -- sh -c '...'")
    record = deployment.record
    session.result({**record.identity(), "command_exit": status}, None)
    raise typer.Exit(status)


def _print_config(session: Session, deployment: "Deployment", worker: str) -> None:
    from tpuctl import paths
    from tpuctl.deployment.hosts.vm import Hosts
    from tpuctl.ssh.openssh import config_block

    record = deployment.record
    with Hosts(deployment) as hosts:
        links = {vm.worker: vm.connect() for vm in hosts.chosen(worker)}
    aliases = {
        f"tpuctl-{record.name}{f'-{number}' if number else ''}": link for number, link in links.items()
    }
    this_tpuctl = ["env", f"TPUCTL_HOME={paths.home()}", sys.executable, "-P", "-m", "tpuctl"]
    renewing = [*this_tpuctl, "ssh", record.id, "--", "true"]
    before = renewing if deployment.record.logs_in_by == "os-login" else []  # its key expires
    text = "\n\n".join(config_block(alias, link, before) for alias, link in aliases.items())
    session.result({**record.identity(), "hosts": list(aliases), "config": text}, text)


def _on_every_host(hosts: "Hosts", command: list[str], output: BinaryIO) -> int:
    """All at once, since a JAX program waits for the others. The status is the first that is not 0."""
    from concurrent.futures import ThreadPoolExecutor

    from tpuctl.display.job_output import Prefixed

    def run(vm: "Vm") -> int:
        out = Prefixed(output, vm.worker)
        errors = Prefixed(sys.stderr.buffer, vm.worker)
        process = vm.connect_as_activity().start(command)
        process.drain_errors(errors)
        process.end_input()
        while data := process.read():
            out(data)
        status = process.wait()
        out(b"")
        errors(b"")
        return status

    hosts.each(lambda vm: vm.connect())  # so that a host that cannot be reached is named, and none starts
    pool = ThreadPoolExecutor(len(hosts.vms))
    try:
        return next(filter(None, list(pool.map(run, hosts.vms))), 0)
    finally:
        pool.shutdown(wait=False)


@with_session
def cp(
    session: Session,
    paths: Annotated[
        list[str], typer.Argument(metavar="SOURCE... TARGET", help="A path on the VM is NAME:PATH, or :PATH.")
    ],
    recursive: Annotated[bool, typer.Option("--recursive", "-r", hidden=True)] = False,  # folders always are
    worker: options.Worker = "0",
) -> None:
    """Copy files or folders to or from the VM, where a path starts with a colon."""
    from tpuctl.deployment.hosts.vm import Hosts
    from tpuctl.ssh import transfer

    *sources, (target_name, target) = [_split(path) for path in paths]
    source_names = {name for name, _ in sources}
    if len(source_names) != 1 or (None in source_names) == (target_name is None):
        raise UsageError(
            "Copy from this machine to one VM, or the other way.", "Example: tpuctl cp data.json :"
        )
    if len(sources) > 1 and target and not target.endswith("/"):
        target += "/"
    _require_distinct_names([source for _, source in sources])
    deployment = session.deployment(target_name or source_names.pop() or None)

    def copy(vm: "Vm") -> transfer.Copied:
        try:
            connection = vm.connect_as_activity()
            if target_name is not None:
                each = [transfer.upload(connection, Path(source), target) for _, source in sources]
            else:
                local = Path(target, f"host-{vm.worker}") if worker == "all" else Path(target)
                if target.endswith("/") or worker == "all":
                    local.mkdir(parents=True, exist_ok=True)
                each = [transfer.download(connection, source, local) for _, source in sources]
        except SshError as error:
            each = [transfer.Copied.stopped(error)]  # the other hosts go on
        copied = sum(each, transfer.Copied())
        return copied.on_host(vm.worker) if len(hosts.vms) > 1 else copied

    with Hosts(deployment) as hosts:
        copied = sum(hosts.each(copy, hosts.chosen(worker)), transfer.Copied())
    for warning in copied.warnings:
        session.warn(warning)
    copied.require_all()
    count = copied.files
    session.say(f"Copied {count} file{'' if count == 1 else 's'}.")
    session.result(
        {"name": deployment.record.name, "files": count, "sandbox": deployment.record.sandbox}, None
    )


def _require_distinct_names(sources: list[str]) -> None:
    seen: dict[str, Path] = {}
    for source in map(Path, sources):
        if seen.setdefault(source.name, source) != source:
            raise UsageError(
                f"{seen[source.name]} and {source} have one name, so one would replace the other.",
                "Copy them one at a time, to different targets.",
            )


def _split(path: str) -> tuple[str | None, str]:
    """The deployment's name, which is None for a local path, and the path."""
    match = re.fullmatch(r"([-a-z0-9]*):(.*)", path, re.DOTALL)
    return (match[1], match[2]) if match else (None, path)
