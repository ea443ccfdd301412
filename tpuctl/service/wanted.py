"""What users have asked of a service, as its controller stores it for the loop."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import Field

from tpuctl.agent.protocol import fingerprint
from tpuctl.cloud.dialects import places_of
from tpuctl.plan.plan import Plan
from tpuctl.preflight.model_facts import ModelFacts
from tpuctl.recipe.loader import reload
from tpuctl.recipe.models import Recipe
from tpuctl.recipe.service import Service
from tpuctl.service.placing import Offer
from tpuctl.state.record import FOLDER_PIN, Exposure, Incident, Pin, Stored

FORMAT = 1
_NOT_OF_A_REPLICA = ("name", "service", "limits", "bench", "ssh")
_FREE_TPU_FIELDS = ("zones", "capacity", "on_preempt", "project")  # a replica that they still allow stays


class Revision(Stored):
    """A plan for replicas. Two revisions differ in what a replica runs."""

    number: int = 0
    fingerprint: str
    requested: dict[str, Any]
    effective: dict[str, Any]
    hub: str
    pins: dict[str, Pin]
    facts: dict[str, ModelFacts]
    secret_names: list[str]
    secret_values: dict[str, str] = Field(repr=False)  # but for those in Secret Manager
    managed_digests: dict[str, str] = Field(default={}, repr=False)  # of those, to notice a new version
    needs_token: list[str]
    upload_digests: list[str]
    checks_flags: bool
    run_setup: bool

    @classmethod
    def of(cls, plan: Plan) -> Self:
        managed = [secret.name for secret in plan.effective.secrets if secret.version_in("")]
        return cls(
            fingerprint=_fingerprint(plan),
            requested=plan.requested.to_json(),
            effective=plan.effective.to_json(),
            hub=plan.hub,
            pins={**plan.earlier_pins, **plan.pins},
            facts=dict(plan.facts),
            secret_names=list(plan.secret_names),
            secret_values={name: value for name, value in plan.secret_values.items() if name not in managed},
            managed_digests={
                name: fingerprint(value) for name, value in plan.secret_values.items() if name in managed
            },
            needs_token=list(plan.needs_token),
            upload_digests=list(plan.upload_digests),
            checks_flags=plan.checks_flags,
            run_setup=plan.run_setup,
        )

    @functools.cached_property
    def recipe(self) -> Recipe:
        return reload(self.effective)

    @property
    def offer(self) -> Offer:
        return Offer(self.number, self.recipe.tpu.zones, self.recipe.tpu.capacity)

    def learn(self, pins: Mapping[str, Pin], facts: Mapping[str, ModelFacts]) -> None:
        """Keep what the first replica has resolved, such as an image's digest, so that all are alike."""
        self.pins = {**self.pins, **pins}
        self.facts = {**self.facts, **facts}


class Wanted(Stored):
    format: int = FORMAT
    id: str
    name: str
    owner: str  # the user's, which every replica carries
    project: str
    sandbox: bool
    has_predecessor: bool = False  # an earlier controller may have left replicas
    port: int  # where the tunnel leads
    replica_key: str = Field(repr=False)
    service: dict[str, Any]
    revisions: dict[int, Revision] = {}
    revision: int = 0
    turn: int = 0  # grows with every change
    attempt: str = ""  # new at each `up` or `rollback`, which gives a revision that has failed another try
    exposure: Exposure | None = None
    tls: str | None = Field(default=None, repr=False)
    changes: list[Incident] = []
    is_stopped: bool = False  # by `down`

    @functools.cached_property
    def rules(self) -> Service:
        return Service.model_validate(Service.mark_later_fields(self.service))

    @property
    def places(self) -> list[str]:
        return [place for revision in self.revisions.values() for place in places_of(revision.recipe.tpu)]


def files_folder(home: Path, digests: list[str]) -> Path:
    """Return where the controller keeps one set of `install.files`."""
    return home / "files" / fingerprint(digests)


def _fingerprint(plan: Plan) -> str:
    recipe = {key: value for key, value in plan.requested.to_json().items() if key not in _NOT_OF_A_REPLICA}
    tpu = {
        key: value for key, value in plan.effective.to_json()["tpu"].items() if key not in _FREE_TPU_FIELDS
    }
    files = [upload["to"] for upload in recipe["install"]["files"]]  # their sources differ by machine
    secrets = [(secret.name, secret.version_in("")) for secret in plan.requested.secrets]
    own = {"tpu": tpu, "install": {**recipe["install"], "files": files}, "secrets": secrets}
    folders = [pin.value["files"] for key, pin in sorted(plan.pins.items()) if key.startswith(FOLDER_PIN)]
    return fingerprint({**recipe, **own}, list(plan.upload_digests), plan.run_setup, *folders)
