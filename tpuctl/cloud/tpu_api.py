"""The provider for the Cloud TPU API, v2 over REST."""

import contextlib
import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from google.cloud import tpu_v2
from google.protobuf.json_format import MessageToDict

from tpuctl.clock import Clock
from tpuctl.cloud import calls, failures, tpu_wire
from tpuctl.cloud.calls import DEADLINE_SECONDS, NotSentError
from tpuctl.cloud.credentials import Login, account_of
from tpuctl.cloud.failures import AlreadyExistsError, NotFoundError
from tpuctl.cloud.gcloud_config import GOOGLE_TPU_ENDPOINT
from tpuctl.cloud.provider import (
    DeleteRefusedError,
    Listing,
    Ref,
    Resource,
    ResourceState,
    TpuRequest,
    UncertainCreateError,
)
from tpuctl.cloud.tpu_transport import TolerantTransport
from tpuctl.errors import CloudUnavailableError, RateLimitError, TpuctlError

T = TypeVar("T")
_ADMISSION_SECONDS = 120
_REFUSAL_SECONDS = 3  # a refused delete fails its operation at once; an accepted one runs for minutes


class TpuApi:
    def __init__(self, project: str, endpoint: str, login: Login, clock: Clock) -> None:
        self._project = project
        self._endpoint = endpoint
        self._login = login
        self._clock = clock
        self._transport = TolerantTransport(endpoint, login.credentials)
        self._client = tpu_v2.TpuClient(transport=self._transport)

    def account(self) -> str:
        return account_of(self._login, may_ask_google=self._endpoint == GOOGLE_TPU_ENDPOINT)

    def create(self, request: TpuRequest, before_sending: Callable[[], None]) -> None:
        body = tpu_wire.create_body(self._project, request)
        message = tpu_v2.CreateQueuedResourceRequest(
            parent=tpu_wire.parent(self._project, request.ref.zone),
            queued_resource_id=request.ref.id,
            request_id=request.request_id,
            queued_resource=tpu_v2.QueuedResource.from_json(json.dumps(body)),
        )
        may_have_arrived = False

        def send() -> Any:
            nonlocal may_have_arrived
            # How long Google remembers a request id is not known, so look before sending again.
            if may_have_arrived and self._read(
                self._client.get_queued_resource, request.ref, "queuedResources"
            ):
                return None
            before_sending()
            try:
                return self._once(self._client.create_queued_resource, message).operation
            except AlreadyExistsError:  # ids are never reused, so it is ours
                return None
            except CloudUnavailableError as error:
                may_have_arrived |= not isinstance(error, NotSentError | RateLimitError)
                raise

        try:
            operation = calls.retrying(send, self._clock)
        except TpuctlError as error:
            if may_have_arrived:
                raise UncertainCreateError(error.message, error.hint) from error
            raise
        if operation:
            self._await_admission(operation)

    def get(self, ref: Ref) -> Resource | None:
        found = self._retrying(lambda: self._read(self._client.get_queued_resource, ref, "queuedResources"))
        request = tpu_wire.read_request(found, self._project) if found else None
        if request and request.state is not ResourceState.ACTIVE:
            return request
        if node := self._retrying(lambda: self._read(self._client.get_node, ref, "nodes")):
            return tpu_wire.read_node(node, request)
        return request and replace(
            request, state=ResourceState.UNKNOWN, detail="ACTIVE, but its node is gone"
        )

    def host_keys(self, ref: Ref, worker: int) -> list[str]:
        query = {"name": self._name(ref, "nodes"), "query_path": "hostkeys/", "worker_ids": [str(worker)]}
        try:
            reply = self._retrying(lambda: self._once(self._client.get_guest_attributes, query))
        except TpuctlError:  # not published yet, or barred by a policy
            return []
        return tpu_wire.read_host_keys(_as_json(reply))

    def delete(self, ref: Ref) -> None:
        # No request id: Google would answer a repeat with the refusal that it gave the first time.
        forced = {"name": self._name(ref, "queuedResources"), "force": True}
        try:
            operation = self._retrying(lambda: self._once(self._client.delete_queued_resource, forced))
        except NotFoundError:
            try:
                lone_node = {"name": self._name(ref, "nodes")}
                operation = self._retrying(lambda: self._once(self._client.delete_node, lone_node))
            except NotFoundError:
                return
        outcome = self._outcome(operation.operation, _REFUSAL_SECONDS) or {}
        if "error" in outcome and outcome["error"].get("code") != failures.NOT_FOUND:
            error = failures.from_status(outcome["error"], self._project)
            refused = outcome["error"].get("code") == failures.FAILED_PRECONDITION
            raise DeleteRefusedError(error.message) if refused else error

    def list_all(self) -> Listing:
        resources: list[Resource] = []
        unreachable: list[str] = []
        query = {"parent": tpu_wire.parent(self._project, "-"), "page_size": 200, "page_token": ""}
        while True:
            pager = self._retrying(lambda: self._once(self._client.list_queued_resources, query))
            page = _as_json(next(iter(pager.pages)))
            resources += [
                tpu_wire.read_request(item, self._project) for item in page.get("queuedResources", [])
            ]
            unreachable += [location.rpartition("/")[2] for location in page.get("unreachable", [])]
            query["page_token"] = page.get("nextPageToken", "")
            if not query["page_token"]:
                return Listing(resources, sorted(set(unreachable)))

    def _name(self, ref: Ref, collection: str) -> str:
        return f"{tpu_wire.parent(self._project, ref.zone)}/{collection}/{ref.id}"

    def _once(self, method: Callable[..., Any], request: object) -> Any:
        return calls.once(lambda: method(request=request, timeout=DEADLINE_SECONDS), self._project)

    def _retrying(self, call: Callable[[], T]) -> T:
        return calls.retrying(call, self._clock)

    def _read(self, method: Callable[..., Any], ref: Ref, collection: str) -> dict[str, Any] | None:
        try:
            return _as_json(self._once(method, {"name": self._name(ref, collection)}))
        except NotFoundError:
            return None

    def _await_admission(self, operation: Any) -> None:
        outcome = self._outcome(operation, _ADMISSION_SECONDS)
        if outcome is None:
            raise UncertainCreateError("Google has not said whether it accepted the request.")
        if "error" in outcome and outcome["error"].get("code") != failures.ALREADY_EXISTS:
            raise failures.from_status(outcome["error"], self._project)

    def _outcome(self, operation: Any, seconds: float) -> dict[str, Any] | None:
        """The finished operation, or None. Polled by hand: the library's polling rejects new fields."""

        def poll() -> Any:
            reply = self._transport.session.get(
                f"{self._endpoint}/v2/{operation.name}", timeout=DEADLINE_SECONDS
            )
            reply.raise_for_status()
            return reply.json()

        latest: dict[str, Any] = MessageToDict(operation)
        with contextlib.suppress(TpuctlError):
            for _ in self._clock.polls(seconds, slowest=2):
                latest = (
                    latest if latest.get("done") else self._retrying(lambda: calls.once(poll, self._project))
                )
                if latest.get("done"):
                    return latest
        return None


def _as_json(message: Any) -> dict[str, Any]:
    # The raw message, since the wrapper warns about a state that is newer than the library.
    return MessageToDict(type(message).pb(message))
