"""`sandbox`."""

import shlex

import typer

from tpuctl.cli import options
from tpuctl.cli.session import session
from tpuctl.cli.teardown import delete_all

app = typer.Typer(help="Start and stop the local stand-in for Google Cloud.", no_args_is_help=True)


@app.command()
def start(as_json: options.Json = False, verbose: options.Verbose = False) -> None:
    """Keep the sandbox running, and print the variables that point gcloud at it."""
    with session(as_json, verbose) as run:
        from tpuctl.lifecycle.placement import SANDBOX_PROJECT
        from tpuctl.sandbox.control import ACCOUNT

        run.progress.sandbox = run.creates_nothing = True
        sandbox = run.wiring.sandbox
        sandbox.tell("hold")
        address = sandbox.open()
        token_file = sandbox.folder / "token"
        token_file.write_text(address.token)
        env = {
            "CLOUDSDK_API_ENDPOINT_OVERRIDES_TPU": f"{address.endpoint}/",
            "CLOUDSDK_AUTH_ACCESS_TOKEN_FILE": str(token_file),
            "CLOUDSDK_CORE_ACCOUNT": ACCOUNT,
            "CLOUDSDK_CORE_PROJECT": SANDBOX_PROJECT,
        }
        run.context.say("The sandbox runs until `tpuctl sandbox stop`. These variables point gcloud at it:")
        exports = "\n".join(f"export {name}={shlex.quote(value)}" for name, value in env.items())
        run.result({"endpoint": address.endpoint, "env": env, "sandbox": True}, exports)


@app.command()
def stop(as_json: options.Json = False, verbose: options.Verbose = False) -> None:
    """Delete everything in the sandbox, and end its processes. The downloaded model is kept."""
    with session(as_json, verbose) as run:
        run.progress.sandbox = run.creates_nothing = True
        records = [record for record in run.context.store.live() if record.sandbox]
        if records or run.wiring.sandbox.is_running:
            run.wiring.sandbox.tell("stop")
        delete_all(run, [run.work_on(record) for record in records], wait=True)
        run.wiring.close()
        run.context.say("The sandbox is stopped.")
        run.result({"sandbox": True}, None)
