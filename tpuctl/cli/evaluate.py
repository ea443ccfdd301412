"""`exec`."""

import sys

import typer

from tpuctl.cli import options
from tpuctl.cli.connect import OWN_FAILURE
from tpuctl.cli.session import Session, with_session
from tpuctl.errors import UsageError


@with_session
def execute(session: Session, name: options.Name = None, model: options.Model = None) -> None:
    """Run a local command with OPENAI_BASE_URL, OPENAI_API_KEY, TPUCTL_MODEL and TPUCTL_TOKENIZER set."""
    command: list[str] = session.trailing
    from tpuctl.deployment.hosts import tunnel
    from tpuctl.deployment.serving import clients
    from tpuctl.deployment.summary import summarise

    session.failure_code = OWN_FAILURE
    if not command:
        raise UsageError(
            "There is no command to run.", "Give it after --, as in: tpuctl exec -- python eval.py"
        )
    clients.require_program(command)
    deployment = session.deployment(name)
    deployment.require_wanted()
    record = deployment.record
    env = clients.environment(deployment, tunnel.ensure(deployment).url, model)
    if record.state != "ready":
        session.warn(f"{record.name} was {record.state} when last seen, so it may not answer.")
    elif record.sandbox:
        session.say(f"A small stand-in model answers for {record.name}.")
    status = clients.run(command, env, sys.stderr if session.as_json else sys.stdout)
    session.result({**summarise(deployment).to_json(), "command_exit": status}, None)
    raise typer.Exit(status)
