"""`doctor --live`: the question before it, and the findings after."""

from typing import Any

from tpuctl import paths
from tpuctl.app import lease
from tpuctl.app.live_trial import Trial
from tpuctl.app.planner import Checked
from tpuctl.cli import prompts
from tpuctl.cli.session import Session
from tpuctl.clock import span
from tpuctl.deployment.summary import summarise
from tpuctl.display.text import wrapped_table
from tpuctl.errors import TpuctlError, as_error
from tpuctl.live.findings import EXPECTED, Findings
from tpuctl.live.recipe import live_recipe
from tpuctl.preflight import prices
from tpuctl.recipe.loader import Overrides

_WORDS = {"pass": "pass", "difference": "DIFFERENCE", "untested": "not tested"}
_SANDBOX_MARK = "[sandbox] "


def doctor_live(
    session: Session, tpu_type: str | None, overrides: Overrides, skip_checks: bool, force: bool
) -> None:
    sandbox = session.sandbox
    price_list = prices.Prices(paths.prices_file())
    requested = live_recipe(tpu_type, overrides, paths.defaults_file(), price_list, sandbox)
    checked = lease.plan(session, requested, skip_checks)
    session.findings = {"estimate": checked.cost}
    _ask(session, checked, force)
    trial = Trial(session, checked)
    error = None
    try:
        trial.run()
    except BaseException as cause:
        error = as_error(cause)
    if not trial.deployment:
        raise error or TpuctlError("No TPU was requested.")

    document: dict[str, Any] = {
        **summarise(trial.deployment).to_json(),
        "passed": not error,
        "checks": trial.findings.to_json(),
        "estimate": checked.cost,
        "paths": paths.to_json(),
    }
    session.conclude(document, _as_text(trial.findings, trial.deployment.record.id, sandbox), error)


def _ask(session: Session, checked: Checked, force: bool) -> None:
    recipe = checked.plan.effective
    if session.sandbox:
        session.say(f"It is free here. On Google Cloud: {prices.describe(checked.cost).message}")
    session.say(
        f"This takes a {recipe.tpu.type} in project {recipe.tpu.project} for a few minutes, and deletes it. "
        f"In case this command is killed, the TPU is set to end after {span(recipe.limits.lifetime or 0)}."
    )
    if not force:
        session.progress.pause()
        prompts.require_leave_to_spend(f"{_SANDBOX_MARK if session.sandbox else ''}Take the TPU?")


def _as_text(findings: Findings, deployment_id: str, sandbox: bool) -> str:
    rows = []
    for name, finding in findings.by_name.items():
        label = "Why" if finding.outcome == "untested" else "Seen"
        lines = [f"Expected: {EXPECTED[name]}.", f"{label}: {finding.seen}", finding.hint]
        rows.append([_WORDS[finding.outcome], name, "\n".join(filter(None, lines))])
    mark = _SANDBOX_MARK if sandbox else ""
    where = " in the sandbox, with no TPU" if sandbox else ""
    text = [
        *wrapped_table(rows, margin=len(mark)).split("\n"),
        f"{len(findings.named('pass'))} passed, {len(findings.named('difference'))} differed and "
        f"{len(findings.named('untested'))} were not tested{where}.",
        f"To share this: tpuctl report {deployment_id}",
    ]
    return "\n".join(f"{mark}{line}" for line in text)
