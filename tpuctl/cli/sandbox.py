"""`sandbox`."""

import shlex
from typing import Annotated, Any

import typer

from tpuctl.cli import options
from tpuctl.cli.session import Session, with_session
from tpuctl.display.text import table
from tpuctl.errors import UsageError
from tpuctl.sandbox.faults import EVENTS, FAULTS

app = typer.Typer(help="Start, stop and disturb the local stand-in for Google Cloud.")


@app.command()
@with_session
def start(session: Session) -> None:
    """Keep the sandbox running, and print the variables that point gcloud at it."""
    from tpuctl.sandbox.control import ACCOUNT

    session.sandbox = session.nothing_bills_yet = True
    sandbox = session.wiring.sandbox
    sandbox.tell("hold")
    address = sandbox.open()
    token_file = sandbox.folder / "token"
    token_file.write_text(address.token)
    env: dict[str, Any] = {
        "CLOUDSDK_API_ENDPOINT_OVERRIDES_TPU": f"{address.endpoint}/",
        "CLOUDSDK_API_ENDPOINT_OVERRIDES_COMPUTE": f"{address.endpoint}/compute/v1/",
        "CLOUDSDK_API_ENDPOINT_OVERRIDES_OSLOGIN": f"{address.endpoint}/",
        "CLOUDSDK_API_ENDPOINT_OVERRIDES_CLOUDRESOURCEMANAGER": f"{address.endpoint}/",
        "CLOUDSDK_AUTH_ACCESS_TOKEN_FILE": str(token_file),
        "CLOUDSDK_CORE_ACCOUNT": ACCOUNT,
        "CLOUDSDK_CORE_PROJECT": session.platform.default_project(),
    }
    session.say("The sandbox runs until `tpuctl sandbox stop`. These variables point gcloud at it:")
    exports = "\n".join(f"export {name}={shlex.quote(value)}" for name, value in env.items())
    session.result({"endpoint": address.endpoint, "env": env, "sandbox": True}, exports)


@app.command()
@with_session
def stop(session: Session) -> None:
    """Delete everything in the sandbox, and end its processes. The downloaded model is kept."""
    from tpuctl.app.teardown import delete_each

    session.sandbox = session.nothing_bills_yet = True
    records = [record for record in session.context.store.live() if record.sandbox]
    if records or session.wiring.sandbox.is_running:
        session.wiring.sandbox.tell("stop")
    delete_each(session, [session.work_on(record) for record in records])
    session.wiring.close()
    session.say("The sandbox is stopped.")
    session.result({"sandbox": True}, None)


@app.command("add-tpu")
@with_session
def add_tpu(
    session: Session,
    name: Annotated[str, typer.Argument(help="For a recipe's tpu.existing.")],
    tpu_type: Annotated[str, typer.Option("--type")] = "v6e-1",
    zone: options.Zone = None,
) -> None:
    """Make a TPU as someone else would. It stays until `sandbox stop`."""
    from tpuctl.plan.placement import place
    from tpuctl.recipe.loader import Overrides, from_flags

    session.sandbox = session.nothing_bills_yet = True
    flags = {"NAME": ("tpu.existing", name), "--type": ("tpu.type", tpu_type)}
    tpu = place(from_flags(flags, Overrides(zone=zone)), None, session.platform).tpu
    made = {"name": name, "type": tpu.type, "project": tpu.project, "zone": tpu.zones[0]}
    for _ in session.context.clock.polls(60, slowest=0.2):
        resources = session.wiring.sandbox.tell("add-tpu", **made)["resources"]
        if any((one["id"], one["state"]) == (name, "ACTIVE") for one in resources):
            break
    session.result({**made, "sandbox": True}, f"tpu: {{existing: {name}, zone: {tpu.zones[0]}}}")


@app.command(epilog="\n\n".join(f"{name}: {effect}" for name, effect in {**FAULTS, **EVENTS}.items()))
@with_session
def fault(
    session: Session,
    kind: Annotated[
        str, typer.Argument(help="One of those below.", autocompletion=lambda: [*FAULTS, *EVENTS])
    ],
    name: options.Name = None,
    zone: Annotated[str | None, typer.Option(help="Only in this zone.")] = None,
    count: Annotated[
        int | None, typer.Option(min=1, help="Only this many times. Default: until `clear`.")
    ] = None,
) -> None:
    """Switch a fault on, or make something happen to a deployment."""
    session.sandbox = session.nothing_bills_yet = True
    if kind in EVENTS and not (zone or count):
        state = session.wiring.sandbox.tell(kind, ids=_struck_by(session, kind, name))
    elif kind in FAULTS and not name:
        state = session.wiring.sandbox.tell("fault", name=kind, zone=zone, count=count)
    else:
        hint = f"With a deployment: {', '.join(EVENTS)}. With --zone or --count: {', '.join(FAULTS)}."
        raise UsageError(f"There is no fault {kind} that takes these arguments.", hint)
    session.say(f"{kind}: {EVENTS.get(kind) or FAULTS[kind]}.")
    session.result({"faults": state["faults"], "sandbox": True}, None)


def _struck_by(session: Session, kind: str, name: str | None) -> list[str]:
    """Return the requests of a deployment or of a replica. Of a service, Google preempts one replica."""
    from tpuctl.deployment.core import labels

    active = [one for one in session.wiring.sandbox.tell("status")["resources"] if one["state"] == "ACTIVE"]
    replicas = [one for one in active if labels.replica_of(one.get("labels", {}))]
    if named := [
        one["id"] for one in replicas if name in (one["labels"][labels.NAME], one["labels"][labels.ID])
    ]:
        return named
    record = session.context.store.choose(name)
    if not record.sandbox:
        raise UsageError(f"{record.name} is not in the sandbox.")
    if record.service and kind == "preempt":
        spot_last = sorted(replicas, key=lambda one: one["spot"])
        return [one["id"] for one in spot_last if one["labels"][labels.SERVICE] == record.id][-1:]
    return [attempt.resource_id for attempt in record.wanted]


@app.command()
@with_session
def clear(session: Session, kind: Annotated[str | None, typer.Argument(help="Default: all.")] = None) -> None:
    """Switch faults off."""
    session.sandbox = session.nothing_bills_yet = True
    if kind and kind not in FAULTS:
        raise UsageError(f"There is no fault {kind}.", f"There are: {', '.join(FAULTS)}.")
    session.result(
        {"faults": session.wiring.sandbox.tell("clear", name=kind)["faults"], "sandbox": True}, None
    )


@app.command()
@with_session
def status(session: Session) -> None:
    """Show the faults that are on, and every request in the sandbox's cloud."""
    session.sandbox = session.nothing_bills_yet = True
    state = session.wiring.sandbox.tell("status")
    rows = [
        ["fault", f["name"], f["zone"] or "every zone", str(f["count"] or "until cleared")]
        for f in state["faults"]
    ]
    rows += [["request", r["id"], r["zone"], r["state"]] for r in state["resources"]]
    rows += [
        ["firewall", f["name"], ",".join(f.get("sourceRanges") or f["sourceTags"]), ""]
        for f in state["firewalls"]
    ]
    rows += [["address", one["name"], one["address"], ""] for one in state.get("addresses", [])]
    document = {
        **{key: state.get(key, []) for key in ("faults", "resources", "firewalls", "addresses")},
        "sandbox": True,
    }
    session.result(document, table(rows) or "The sandbox has no fault and no request.")
