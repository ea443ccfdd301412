"""`chat`."""

import contextlib
import importlib
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from tpuctl.cli import options
from tpuctl.cli.session import Session, with_session
from tpuctl.display import output
from tpuctl.errors import Hangup, ServerError, Terminated, UsageError

if TYPE_CHECKING:
    from tpuctl.client.chat import Conversation

_BASE_MODEL = "This model has no chat template, so it continues your text instead of answering it."


@with_session
def chat(
    session: Session,
    name: options.Name = None,
    message: Annotated[
        str | None, typer.Option("--message", "-m", help="Send this, print the answer and exit.")
    ] = None,
    chosen: options.Model = None,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="The longest answer.")] = None,
    temperature: Annotated[float | None, typer.Option(min=0, help="Default: the server's.")] = None,
) -> None:
    """Talk to the model. With no -m and no terminal, the message is read from stdin."""
    from tpuctl.client.chat import Conversation
    from tpuctl.deployment.hosts import tunnel
    from tpuctl.deployment.serving import clients

    if message is None:
        session.refuse_json("a conversation; give -m TEXT")
    deployment = session.deployment(name)
    deployment.require_wanted()
    if message is None and not sys.stdin.isatty():
        message = sys.stdin.read()
    if message is not None and not message.strip():
        raise UsageError("The message is empty.", "Give one with -m TEXT.")
    url = tunnel.ensure(deployment).url
    server = clients.entry_of(deployment, chosen)
    model = chosen or server.served_name
    record = deployment.record
    if record.sandbox:
        session.say(f"{server.model} answers, on this machine's CPU.")
    sampling = {"max_tokens": max_tokens, "temperature": temperature}
    conversation = Conversation(url, clients.api_key(deployment), model, system, sampling)
    try:
        if message is None:
            _converse(session, conversation, model)
        elif session.as_json:
            answer = "".join(conversation.say(message))
            session.result(
                {"name": record.name, "model": model, "answer": answer, "sandbox": record.sandbox}, None
            )
        else:
            _stream(session, conversation, message)
    except ServerError:
        deployment.require_tpu()  # a preemption is the better explanation
        raise


def _stream(session: Session, conversation: "Conversation", message: str) -> None:
    was_base = conversation.is_base_model
    with output.in_pieces() as write:
        for number, piece in enumerate(conversation.say(message)):
            if number == 0 and conversation.is_base_model and not was_base:
                session.say(_BASE_MODEL)
            write(piece)


def _converse(session: Session, conversation: "Conversation", model: str) -> None:
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # gives input() editing and history
    session.say(f"Talking to {model}. Ctrl-C cuts an answer short, and Ctrl-D leaves.")
    while True:
        try:
            message = input("> ")
        except EOFError:
            output.out()
            return
        try:
            if message.strip():
                _stream(session, conversation, message)
        except (Terminated, Hangup):
            raise
        except KeyboardInterrupt:
            continue
