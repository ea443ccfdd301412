"""What commands can ask of a controller. Each request is safe to repeat, and none needs the loop to run."""

import contextlib
import secrets
import shutil
import tarfile
from collections.abc import Callable
from datetime import timedelta
from typing import IO

from tpuctl.agent.protocol import Json
from tpuctl.clock import Clock
from tpuctl.deployment.serving import certificates, expose
from tpuctl.errors import OvertakenError, UsageError
from tpuctl.recipe.service import Replicas
from tpuctl.service.home import Home, running_revision
from tpuctl.service.ledger import Ledger
from tpuctl.service.proxy import ProxyDownError
from tpuctl.service.proxy_config import REPLICA_CA, REPLICA_HOST, REPLICA_PEM
from tpuctl.service.wanted import Revision, Wanted, files_folder
from tpuctl.state.record import Exposure, Incident
from tpuctl.state.service_report import Report
from tpuctl.state.store import Store

_FOR_GOOD = timedelta(days=36_500)
_CHANGES_KEPT = 100


class Control:
    def __init__(self, home: Home, clock: Clock, upload: IO[bytes] | None = None) -> None:
        self._home = home
        self._clock = clock
        self._upload = upload

    def answer(self, verb: str, details: Json) -> Json:
        verbs: dict[str, Callable[..., Json | None]] = {
            "report": self._report,
            "has_files": self._has_files,
            "put_files": self._put_files,
            "set": self._set,
            "scale": self._scale,
            "roll_back": self._roll_back,
            "expose": self._expose,
            "stop": self._stop,
            "requests": self._requests,
        }
        if verb not in verbs:
            raise UsageError(
                f"The controller's tpuctl is too old for `{verb}`.", "`tpuctl up <id>` upgrades it."
            )
        reply = verbs[verb](**details) or {}
        return {**reply, "port": self._home.wanted().port} if self._home.is_set else reply

    def _report(self) -> Json | None:
        if not self._home.is_set:
            return None
        wanted = self._home.wanted()
        progress = self._home.progress()  # first, since the loop writes it last
        ledger = self._home.ledger()
        with contextlib.suppress(ProxyDownError):
            ledger.note_counters(self._home.proxy.traffic().counters)
        revision = wanted.revisions[running_revision(wanted, ledger)]
        applied = {
            "recipe": {**revision.requested, "service": wanted.service},
            "effective": {**revision.effective, "service": wanted.service},
            **revision.model_dump(mode="json", include={"pins", "upload_digests"}),
            "model_facts": revision.model_dump(mode="json")["facts"],
        }
        report = Report(
            **progress.model_dump(),
            loop_runs=self._home.loop_runs,
            asked_turn=wanted.turn,
            revision=wanted.revision,
            serving=ledger.serving,
            update_failed=revision.number != wanted.revision,
            applied=applied,
            places=[*wanted.places, *(member.zone for member in ledger.members.values())],
            exposure=wanted.exposure,
            key_requests=ledger.requests_by(wanted.exposure),
            usage=ledger.usage,
            events=[*ledger.events, *wanted.changes],
        )
        return {"report": report.model_dump(mode="json")}

    def _has_files(self, digests: list[str]) -> Json:
        return {"has_them": files_folder(self._home.private, digests).exists()}

    def _put_files(self, digests: list[str]) -> None:
        folder = files_folder(self._home.private, digests)
        draft = folder.with_suffix(".part")
        shutil.rmtree(draft, ignore_errors=True)
        with tarfile.open(fileobj=self._upload, mode="r|") as archive:
            archive.extraction_filter = getattr(tarfile, "tar_filter", None)  # Debian 12's Python has none
            archive.extractall(draft)
        if not folder.exists():
            draft.rename(folder)

    def _set(
        self, identity: Json, revision: Json, service: Json, token: str, restarts: bool, by: str
    ) -> None:
        new = Revision.model_validate(revision)
        first = Wanted(**identity, service=service, replica_key=expose.new_key())
        self._ensure_certificate()
        with self._home.changing(first) as wanted:
            if wanted.is_stopped:
                raise UsageError(f"{wanted.name} is being deleted, by another machine.")
            if wanted.attempt == token:
                return
            ledger = self._home.ledger()
            latest = [wanted.revisions.get(number or 0) for number in (wanted.revision, ledger.serving)]
            for earlier in filter(None, latest):  # a machine that has attached may lack the secrets
                kept = {
                    name: value for name, value in earlier.secret_values.items() if name in new.secret_names
                }
                new.secret_values = {**kept, **new.secret_values}
                digests = {
                    name: one for name, one in earlier.managed_digests.items() if name in new.secret_names
                }
                new.managed_digests = {**digests, **new.managed_digests}
            alike = [one for one in latest if one and _runs_the_same(one, new) and not restarts]
            same = next((one for one in alike if _needs_no_proof(one, new, ledger)), None)
            new.number = same.number if same else max(wanted.revisions, default=0) + 1
            if same:
                new.learn(same.pins, same.facts)
            if new.number != wanted.revision:
                self._note(wanted, "revision", f"Revision {new.number} was asked for by {by}.", by)
            if service["replicas"] != wanted.service["replicas"]:
                self._note_scale(wanted, service["replicas"], by)
            in_use = {new.number, ledger.serving, ledger.previous, wanted.revision}
            in_use |= {member.revision for member in ledger.members.values()}
            revisions = {**wanted.revisions, new.number: new}
            wanted.revisions = {number: one for number, one in revisions.items() if number in in_use}
            wanted.service = service
            _ask_for(wanted, new.number, token)
            self._drop_unused_files(wanted)

    def _scale(self, replicas: Json, by: str) -> None:
        with self._home.changing() as wanted:
            if replicas != wanted.service["replicas"]:
                self._note_scale(wanted, replicas, by)
            wanted.service["replicas"] = replicas
            wanted.turn += 1

    def _roll_back(self, by: str, token: str) -> None:
        """Go back from an update that has not answered, or else to the revision that served before."""
        with self._home.changing() as wanted:
            if wanted.attempt == token:
                return
            ledger = self._home.ledger()
            earlier = ledger.previous if wanted.revision == ledger.serving else ledger.serving
            if earlier is None or earlier not in wanted.revisions:
                raise UsageError(f"{wanted.name} has no earlier revision that has served.")
            self._note(wanted, "revision", f"Rolled back to revision {earlier} by {by}.", by)
            _ask_for(wanted, earlier, token)

    def _expose(self, exposure: Json | None, before: Json | None, tls: str | None) -> None:
        new, earlier = (Exposure.model_validate(one) if one else None for one in (exposure, before))
        with self._home.changing() as wanted:
            if wanted.exposure not in (earlier, new):
                raise OvertakenError(
                    "Another machine has just changed its keys or its exposure.", "Run this again."
                )
            wanted.exposure = new
            wanted.tls = (tls or wanted.tls) if new and new.allow else None

    def _stop(self) -> None:
        if self._home.is_set:
            self._home.stop()

    def _requests(self) -> Json:
        records = Store(self._home.private, lambda _: None).live()
        return {
            "attempts": [one.model_dump(mode="json") for record in records for one in record.open_attempts]
        }

    def _ensure_certificate(self) -> None:
        proxy = self._home.proxy
        if not (proxy.folder / REPLICA_CA).exists():
            certificate, key = certificates.generate(REPLICA_HOST, [], self._clock.now(), _FOR_GOOD)
            proxy.write(REPLICA_PEM, certificate + key)
            proxy.write(REPLICA_CA, certificate)

    def _drop_unused_files(self, wanted: Wanted) -> None:
        used = [files_folder(self._home.private, one.upload_digests) for one in wanted.revisions.values()]
        for folder in self._home.private.glob("files/*"):
            if folder not in used:
                shutil.rmtree(folder, ignore_errors=True)

    def _note_scale(self, wanted: Wanted, replicas: Json, by: str) -> None:
        self._note(
            wanted, "scaled", f"service.replicas was set to {Replicas.model_validate(replicas)} by {by}.", by
        )

    def _note(self, wanted: Wanted, kind: str, reason: str, by: str) -> None:
        change = Incident(key=secrets.token_hex(8), at=self._clock.now(), kind=kind, reason=reason, by=by)
        wanted.changes = [*wanted.changes, change][-_CHANGES_KEPT:]


def _runs_the_same(one: Revision, other: Revision) -> bool:
    return all(
        getattr(one, part) == getattr(other, part)
        for part in ("fingerprint", "secret_values", "managed_digests")
    )


def _needs_no_proof(one: Revision, new: Revision, ledger: Ledger) -> bool:
    """Whether the new zones and capacity allow all the earlier ones, or a replica that has answered."""
    allowed = set(new.offer.places())
    answered = [
        member.place
        for member in ledger.members.values()
        if member.joined_at and member.revision == one.number
    ]
    return allowed >= set(one.offer.places()) or bool(allowed.intersection(answered))


def _ask_for(wanted: Wanted, revision: int, token: str) -> None:
    wanted.revision = revision
    wanted.attempt = token
    wanted.turn += 1
