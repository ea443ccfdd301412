"""`keys`."""

from typing import TYPE_CHECKING, Annotated

import typer

from tpuctl.cli import options
from tpuctl.cli.session import Session, with_session
from tpuctl.clock import rfc3339
from tpuctl.display.text import table
from tpuctl.errors import UsageError

if TYPE_CHECKING:
    from tpuctl.deployment.core.deployment import Deployment

app = typer.Typer(help="Add, list and revoke the API keys of a service or an exposed deployment.")
Words = Annotated[
    list[str],
    typer.Argument(metavar="[NAME] KEY", help="The deployment, if there are several, and the key's name."),
]


@app.command()
@with_session
def add(
    session: Session,
    words: Words,
    rate: Annotated[
        int | None,
        typer.Option(min=1, max=1_000_000, help="The most requests in a minute. Default: no limit."),
    ] = None,
) -> None:
    """Make a named key, and print it once."""
    from tpuctl.deployment.serving import gateway, keys

    deployment, name = _choose(session, words)
    key = keys.add(deployment, name, rate)
    url = gateway.public_url(deployment.record)
    session.say(
        "The key is shown only now."
        if url
        else "The key is shown only now, and works after `tpuctl expose <id>`."
    )
    document = {**deployment.record.identity(), "key": name, "api_key": key, "rate": rate, "exposed_url": url}
    session.result(document, key, reveal=True)


@app.command("list")
@with_session
def list_keys(session: Session, name: options.Name = None) -> None:
    """Show each key's name, rate limit and count of requests."""
    _show(session, _deployment(session, name))


@app.command()
@with_session
def revoke(session: Session, words: Words) -> None:
    """End a key at once. Answers under way go on."""
    from tpuctl.deployment.serving import keys

    deployment, name = _choose(session, words)
    keys.revoke(deployment, name)
    session.say(f"{name} is revoked.")
    _show(session, deployment)


def _choose(session: Session, words: list[str]) -> tuple["Deployment", str]:
    if len(words) > 2:
        raise UsageError("Give one key at a time.", "Example: tpuctl keys add my-service search-team")
    return _deployment(session, words[0] if len(words) == 2 else None), words[-1]


def _deployment(session: Session, name: str | None) -> "Deployment":
    from tpuctl.deployment import attach

    deployment = session.deployment(name)
    attach.follow_if_replaced(deployment)
    return deployment


def _show(session: Session, deployment: "Deployment") -> None:
    from tpuctl.deployment.serving import keys

    found = [
        {"name": key.name, "rate": key.rate, "requests": requests, "created_at": rfc3339(key.created_at)}
        for key, requests in keys.with_requests(deployment)
    ]
    rows = [["-" if value is None else str(value) for value in key.values()] for key in found]
    if not rows:
        session.say(f"{deployment.record.name} has no keys.")
    text = table([["KEY", "RATE/MIN", "REQUESTS", "CREATED"], *rows]) if rows else None
    session.result({**deployment.record.identity(), "keys": found}, text)
