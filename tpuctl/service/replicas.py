"""The slow work on one replica, which is an ordinary deployment: making, joining, checking and ending it."""

import contextlib
import functools
import http.client
import math
import secrets
import shutil
import ssl
from dataclasses import replace
from datetime import datetime

from tpuctl import masking
from tpuctl.cloud.provider import Target
from tpuctl.deployment import attach, converge, down, registration
from tpuctl.deployment.core import labels
from tpuctl.deployment.core.context import Context
from tpuctl.deployment.core.deployment import Deployment
from tpuctl.deployment.hosts import logs
from tpuctl.deployment.hosts.vm import Hosts
from tpuctl.deployment.observe import Observation, observe
from tpuctl.deployment.serving import expose, gateway
from tpuctl.deployment.tpu import discovery, limits
from tpuctl.deployment.tpu.discovery import Found
from tpuctl.errors import ServerError, TpuctlError, UsageError
from tpuctl.plan import secret_values
from tpuctl.plan.plan import Plan
from tpuctl.recipe.loader import reload
from tpuctl.recipe.models import Recipe
from tpuctl.recipe.ssh import Ssh
from tpuctl.service.home import Home
from tpuctl.service.ledger import Member
from tpuctl.service.placing import Place
from tpuctl.service.proxy_config import REPLICA_CA, REPLICA_PEM
from tpuctl.service.wanted import files_folder
from tpuctl.state import transitions
from tpuctl.state.record import Exposure, Record, ReplicaOf

_LONGEST_WAIT = 300  # for a TPU in one place, while there are others to try
_REACH_SECONDS = 60
_LOG_SECONDS = 20


def replica_recipe(
    recipe: Recipe, name: str, place: Place, lease: int, seconds_left: float = math.inf
) -> Recipe:
    """Return the recipe in one place, with the lease as its lifetime and the controller's own way in."""
    choices = len(recipe.tpu.zones) * len(recipe.tpu.capacity)
    wait = recipe.limits.queue // choices
    if choices > 1 and place.capacity != "flex-start":
        wait = min(wait, _LONGEST_WAIT)
    times = {
        limit: int(max(min(seconds, seconds_left), 1))
        for limit, seconds in {"queue": wait, "lifetime": lease}.items()
    }
    tpu = {"zones": [place.zone], "capacity": [place.capacity], "on_preempt": "fail"}
    unreserved = {} if place.capacity == "reserved" else {"reservation": None, "reservation_mode": None}
    return recipe.model_copy(
        update={
            "name": name,
            "service": None,
            "tpu": recipe.tpu.model_copy(update={**tpu, **unreserved}),
            "ssh": recipe.ssh.model_copy(update={"via": "internal", "key_file": None}),
            "limits": recipe.limits.model_copy(update={**times, "budget": None}),
        }
    )


class Replicas:
    def __init__(self, context: Context, target: Target, home: Home) -> None:
        self._context = context
        self._target = target
        self._home = home

    def record(self, replica: str) -> Record | None:
        store = self._context.store
        return store.load(replica) if store.exists(replica) else None

    def recorded(self) -> list[Record]:
        return self._context.store.all()

    def listed(self) -> tuple[list[Found], list[str]]:
        """Return the replicas that Google has, by their labels, and their places that it could not list."""
        listing = self._context.cloud(self._target).list_all()
        by_id: dict[str, Found] = {}
        for one in sorted(listing.resources, key=lambda one: one.is_alive):
            if labels.is_replica_of(one, self._home.wanted().id):
                by_id.setdefault(one.labels[labels.ID], Found(self._target)).resources.append(one)
        return list(by_id.values()), listing.unread_of(self._home.wanted().places)

    def new_name(self) -> tuple[str, str]:
        """Return an id and a name for a replica."""
        replica = secrets.token_hex(4)
        return replica, f"{self._home.wanted().name[:33].rstrip('-')}-{replica[:6]}"

    def bring_up(self, replica: str, member: Member, seconds_left: float) -> Record:
        """Take a replica to where the controller has reached it. It can be run again after any end."""
        record = self.record(replica)
        if not (record and record.tpu_was_ready):
            if member.was_found and member.revision not in self._home.wanted().revisions:
                raise UsageError("It was not ready, and its recipe is not this controller's.")
            plan = self._plan(member, record, seconds_left)
            record = record or self._register(replica, member, plan)
            converge.converge(Deployment(self._context, record), plan, "keep", resumes=True)
        deployment = self._deployment(replica)
        self._open_to_the_controller(deployment)
        self._await_contact(deployment)
        return deployment.record

    def adopt(self, found: Found) -> None:
        """Record a replica that this controller did not make. One that cannot be used is to be deleted."""
        try:
            attach.attach_to(self._context, found, Ssh(via="internal"))
        except TpuctlError:
            discovery.adopt_for_deletion(self._context, found.as_record(self._context))

    def look(self, replica: str) -> Observation:
        return observe(self._deployment(replica))

    def renew(self, replica: str, until: datetime) -> None:
        limits.renew_lease(self._deployment(replica), until)

    def cancel(self, replica: str, reason: str) -> None:
        """Make a `bring_up` that is under way stop."""
        if self.record(replica):
            self._deployment(replica).apply(transitions.begin_deletion, reason)

    def delete(self, replica: str, keeps_logs: bool) -> None:
        if not self.record(replica):
            return
        deployment = self._deployment(replica)
        if keeps_logs:
            self._keep_logs(deployment)
        down.down(deployment, agree=lambda _: True)

    def forget(self, replica: str) -> None:
        self._context.store.forget(replica)

    def get(self, exposure: Exposure, path: str) -> tuple[int, str]:
        """Ask a replica's gateway, as HAProxy does. Raises OSError."""
        link = http.client.HTTPSConnection(exposure.bind, exposure.port, timeout=10, context=self._tls)
        try:
            with contextlib.closing(link):
                link.request(
                    "GET", path, headers={"Authorization": f"Bearer {self._home.wanted().replica_key}"}
                )
                reply = link.getresponse()
                return reply.status, reply.read().decode(errors="replace")
        except http.client.HTTPException as error:
            raise OSError(str(error)) from None

    @functools.cached_property
    def _tls(self) -> ssl.SSLContext:
        tls = ssl.create_default_context(cafile=self._home.proxy.folder / REPLICA_CA)
        tls.check_hostname = False  # only replicas have the one certificate that it trusts
        return tls

    def _deployment(self, replica: str) -> Deployment:
        return Deployment(self._context, self._context.store.load(replica))

    def _register(self, replica: str, member: Member, plan: Plan) -> Record:
        wanted = self._home.wanted()
        fingerprint = wanted.revisions[member.revision].fingerprint
        parent = ReplicaOf(id=wanted.id, name=wanted.name, revision=member.revision, fingerprint=fingerprint)
        plan.require_token()
        record = registration.new_record(self._context, plan, self._target, replica, "")
        record = record.model_copy(update={"owner": wanted.owner, "replica_of": parent})
        self._context.store.add(record)
        return record

    def _plan(self, member: Member, record: Record | None, seconds_left: float) -> Plan:
        revision = self._home.wanted().revisions[member.revision]
        platform = self._context.platform(self._target.sandbox)
        requested = self._for_one_replica(reload(revision.requested), member, seconds_left)
        effective = self._for_one_replica(revision.recipe, member, seconds_left)
        if record:  # its lease runs already
            requested, effective = record.requested, record.effective
        managed = effective.model_copy(
            update={"secrets": [one for one in effective.secrets if one.version_in("")]}
        )
        read = secret_values.read(managed, self._context.cloud(self._target).read_secret, [])
        for value in revision.secret_values.values():
            masking.add(value)
        return replace(
            Plan.of(requested, platform.adapt(effective, record, revision.run_setup)[0], record),
            hub=revision.hub,
            pins=record.pins if record and record.pins else revision.pins,
            facts=revision.facts,
            secret_names=revision.secret_names,
            secret_values={**revision.secret_values, **read},
            needs_token=revision.needs_token,
            upload_digests=revision.upload_digests,
            ray_port=platform.ray_port(record),
            starts_anew=True,
            checks_flags=revision.checks_flags,
            run_setup=revision.run_setup,
        )

    def _for_one_replica(self, recipe: Recipe, member: Member, seconds_left: float) -> Recipe:
        """Return a replica's recipe, with the controller's copies of `install.files`."""
        wanted = self._home.wanted()
        revision = wanted.revisions[member.revision]
        folder = files_folder(self._home.private.absolute(), revision.upload_digests)
        files = [
            upload.model_copy(update={"source": str(next((folder / str(index)).glob("*"), folder))})
            for index, upload in enumerate(recipe.install.files)
        ]
        places = {"zones": revision.recipe.tpu.zones}
        local = {
            "install": recipe.install.model_copy(update={"files": files}),
            "tpu": recipe.tpu.model_copy(update=places),
        }
        return replica_recipe(
            recipe.model_copy(update=local), member.name, member.place, wanted.rules.lease, seconds_left
        )

    def _open_to_the_controller(self, deployment: Deployment) -> None:
        """Have the gateway listen inside the network, for the one key that only the controller has."""
        deployment.require_tpu()
        record = deployment.record
        inside = record.hosts[0].internal_address or record.hosts[0].address
        port = record.exposure.port if record.exposure else deployment.platform.public_port()
        hashes = [expose.hashed(self._home.wanted().replica_key)]
        exposure = Exposure(
            allow=[], port=port, key_hashes=hashes, address=inside, bind=inside, shows_metrics=True
        )
        tls = (self._home.proxy.folder / REPLICA_PEM).read_text()
        with (
            deployment.exclusive(),
            Hosts(deployment, _REACH_SECONDS) as hosts,
            deployment.step("gateway", "Gateway"),
        ):
            gateway.set_exposure(deployment, hosts.head, record.effective.serve, exposure, tls)

    def _await_contact(self, deployment: Deployment) -> None:
        exposure = deployment.record.exposure
        assert exposure
        for _ in deployment.clock.polls(_REACH_SECONDS, slowest=2):
            deployment.require_wanted()
            try:
                if (status := self.get(exposure, "/health")[0]) == 200:
                    return
                problem = f"its health check answers {status}"
            except OSError as error:
                problem = str(error.strerror or error)
        deployment.require_tpu()
        raise ServerError(
            f"The controller cannot use port {exposure.port} of the replica: {problem}.",
            f"The firewall rule {labels.replica_tag(self._home.wanted().id)} must be in force. "
            "`tpuctl up <id>` makes it again.",
        )

    def _keep_logs(self, deployment: Deployment) -> None:
        folder = deployment.folder / logs.FOLDER
        with contextlib.suppress(OSError):
            if folder.exists() or logs.save(deployment, _LOG_SECONDS):
                shutil.rmtree(self._home.failed_logs, ignore_errors=True)
                shutil.copytree(folder, self._home.failed_logs)
