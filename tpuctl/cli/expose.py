"""`expose`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tpuctl.cli import options
from tpuctl.cli.session import Session, with_session
from tpuctl.display.text import table
from tpuctl.errors import UsageError

if TYPE_CHECKING:
    from tpuctl.deployment.core.deployment import Deployment


@with_session
def expose(
    session: Session,
    name: options.Name = None,
    allow: Annotated[
        list[str] | None, typer.Option(metavar="CIDR", help="Who may reach it. Required the first time.")
    ] = None,
    world: Annotated[bool, typer.Option("--allow-world", help="Accept a range such as 0.0.0.0/0.")] = False,
    port: Annotated[int | None, typer.Option(min=1024, max=65535, help="Default: 8443.")] = None,
    cert: Annotated[Path | None, typer.Option(help="Your own certificate chain, as PEM.")] = None,
    key: Annotated[Path | None, typer.Option(help="Its private key.")] = None,
    rotate: Annotated[bool, typer.Option("--rotate-key", help="Replace the API key.")] = False,
    stop: Annotated[bool, typer.Option("--stop", help="Close it, and delete the firewall rule.")] = False,
) -> None:
    """Serve other machines, over TLS and behind an API key, which is shown once."""
    from tpuctl.deployment.serving import expose as exposing
    from tpuctl.deployment.summary import summarise
    from tpuctl.recipe.ranges import read_ranges

    if stop and (allow or world or port or cert or key or rotate):
        raise UsageError("--stop takes no other option.")
    if bool(cert) != bool(key):
        raise UsageError("--cert and --key go together.", "With neither, a certificate is generated.")
    ranges = read_ranges(allow or [], world)
    deployment = session.deployment(name)
    if stop:
        was_open = exposing.stop(deployment)
        session.say(f"{deployment.record.name} {'is no longer' if was_open else 'was not'} exposed.")
        session.result(summarise(deployment).to_json(), None)
        return
    if deployment.record.sandbox:
        session.say("In the sandbox it listens on loopback, and the firewall rule has no effect.")
    own_files = [str(path.expanduser().absolute()) for path in (cert, key) if path]
    api_key = exposing.expose(deployment, exposing.Wanted(ranges, port, own_files, rotate))
    show_exposure(session, deployment, summarise(deployment).to_json(), api_key)


def show_exposure(
    session: Session, deployment: "Deployment", summary: dict[str, Any], api_key: str | None
) -> None:
    from tpuctl.deployment.serving import gateway

    exposure = deployment.record.exposure
    assert exposure
    certificate = str(gateway.certificate_file(deployment)) if exposure.certificate else None
    if api_key:
        session.say("The key is shown only now. `tpuctl expose <id> --rotate-key` replaces it.")
    if certificate:
        session.say("Clients must trust the certificate, as with curl's --cacert or SSL_CERT_FILE.")
    rows = {
        "url": summary["exposed_url"],
        "api key": api_key or "as before",
        "certificate": certificate or "your own",
        "allowed": ", ".join(exposure.allow),
    }
    document = {**summary, "api_key": api_key, "certificate": certificate, "allow": exposure.allow}
    session.result(
        document, table([[label, str(value)] for label, value in rows.items()]), reveal=bool(api_key)
    )
