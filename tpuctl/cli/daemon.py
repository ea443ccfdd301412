"""The entry point of a deployment's background process: `ROLE ID ARGS`."""

import os
import socket
import sys

from tpuctl.cli.session import session
from tpuctl.lifecycle.tunnel_keeper import keep


def main(role: str, deployment_id: str, descriptor: str) -> None:
    with session(as_json=False, verbose=False) as run:
        deployment = run.work_on(run.context.store.load(deployment_id))
        listener = socket.socket(fileno=int(descriptor))
        listener.set_inheritable(False)
        keep(deployment, listener, lambda link: run.context.say(f"Forwarding {link.url}"))


if __name__ == "__main__":
    import typer

    try:
        main(*sys.argv[1:])
    except typer.Exit as end:
        os._exit(end.exit_code)
