"""The provider for Google Cloud, which has TPUs in two APIs."""

import base64
import contextlib
import functools
import importlib
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from tpuctl import handover  # noqa: F401  (before any import that an older process could not meet)
from tpuctl.clock import Clock
from tpuctl.cloud import answers
from tpuctl.cloud.addresses import GoogleAddresses
from tpuctl.cloud.buckets import GoogleBuckets
from tpuctl.cloud.compute_api import ComputeApi
from tpuctl.cloud.credentials import Login, account_of
from tpuctl.cloud.dialects import DIALECTS
from tpuctl.cloud.failures import NotFoundError, WrongStateError
from tpuctl.cloud.firewall import GoogleFirewall
from tpuctl.cloud.gcloud_config import GOOGLE_TPU_ENDPOINT
from tpuctl.cloud.os_login import GoogleOsLogin
from tpuctl.cloud.provider import (
    ApiDisabledError,
    Changes,
    Deletion,
    Listing,
    Node,
    NoEndpointError,
    Ref,
    Resource,
    TpuRequest,
)
from tpuctl.cloud.rest import Rest
from tpuctl.cloud.survey import GoogleSurvey
from tpuctl.errors import AccessError, CloudError, CredentialsError, RecipeError, TpuctlError

if TYPE_CHECKING:
    from tpuctl.cloud.tpu_api import TpuApi


class GoogleCloud:
    def __init__(
        self, project: str, endpoint: str, login: Login, clock: Clock, serves_all: bool = False
    ) -> None:
        """With `serves_all`, the TPU API's endpoint answers for Google's other APIs too."""
        self._endpoint = endpoint
        self._login = login
        self._rest = Rest(project, endpoint, login, clock, serves_all)

    def account(self) -> str:
        return account_of(self._login, may_ask_google=self._endpoint == GOOGLE_TPU_ENDPOINT)

    def survey(self, api: str = "tpu") -> GoogleSurvey:
        return GoogleSurvey(self._rest, api)

    def buckets(self) -> GoogleBuckets:
        return GoogleBuckets(self._rest)

    def firewall(self) -> GoogleFirewall:
        return GoogleFirewall(self._rest)

    def addresses(self) -> GoogleAddresses:
        return GoogleAddresses(self._rest)

    def os_login(self) -> GoogleOsLogin:
        return GoogleOsLogin(self._rest)

    def read_secret(self, version: str) -> str:
        try:
            reply = self._rest.call("secretmanager", "GET", f"v1/{version}:access")
            if "payload" not in reply:
                raise answers.foreign("without the secret")
            data = reply["payload"].get("data", "")
            return base64.b64decode(data).decode().removesuffix("\n")  # which `echo` adds
        except (NotFoundError, WrongStateError, UnicodeDecodeError) as error:
            why = "It is not text." if isinstance(error, UnicodeDecodeError) else error.message
            raise RecipeError(f"Cannot use the secret {version}. {why}", "Check its `from`.") from None

    def create(self, request: TpuRequest, before_sending: Callable[[], None]) -> None:
        self._api(request.ref).create(request, before_sending)

    def get(self, ref: Ref) -> Resource | None:
        found = self._api(ref).get(ref)
        return found and replace(found, ref=ref)

    def deletion_of(self, ref: Ref) -> Deletion | None:
        with contextlib.suppress(TpuctlError, LookupError, ValueError):
            return self._api(ref).deletion_of(ref)
        return None

    def require_google(self) -> None:
        self._rest.require_google()

    def host_keys(self, ref: Ref, worker: int) -> list[str]:
        return self._api(ref).host_keys(ref, worker)

    def iap_command(self, ref: Ref, worker: int, port: int) -> list[str]:
        tunnel = self._api(ref).iap_command(ref, worker, port)
        where = [f"--project={self._rest.project}", f"--zone={ref.zone}"]
        return [*tunnel, "--listen-on-stdin", *where, "--verbosity=warning", "--quiet"]

    def delete(self, ref: Ref) -> None:
        if ref.borrowed:
            raise TpuctlError(f"tpuctl did not make {ref.id}, and does not delete it.")
        self._api(ref).delete(ref)

    def change_metadata(self, ref: Ref, changes: Changes) -> Node:
        return self._api(ref).change_metadata(ref, changes)

    def list_all(self, zone: str | None = None) -> Listing:
        """List the TPUs of both APIs. An API that is switched off counts as empty."""
        problem = None
        try:
            usual = self._tpu.list_all(zone)
        except CredentialsError:
            raise
        except AccessError as error:
            problem = error
            usual = Listing([], [] if isinstance(error, ApiDisabledError) else [DIALECTS["tpu"].title])
        try:
            other = ComputeApi(self._rest).list_all(zone)
        except (AccessError, CloudError) as error:
            if problem:
                raise problem from None
            other = _without_instances(error)
        unreachable = sorted({*usual.unreachable, *other.unreachable})
        return replace(other, resources=[*usual.resources, *other.resources], unreachable=unreachable)

    def _api(self, ref: Ref) -> "TpuApi | ComputeApi":
        return ComputeApi(self._rest) if ref.api == "compute" else self._tpu

    @functools.cached_property
    def _tpu(self) -> "TpuApi":
        from tpuctl.cloud.tpu_api import TpuApi

        return TpuApi(self._rest, self._endpoint)


def load_lazy_modules() -> None:
    """Import now what `GoogleCloud` would import at first use.

    A long-running process calls this at its start, so that it never reads a newer release's files.
    """
    importlib.import_module("tpuctl.cloud.tpu_api")


def _without_instances(error: TpuctlError) -> Listing:
    """Return what stands for Compute Engine's listing after this failure to read it."""
    title = DIALECTS["compute"].title
    if isinstance(error, ApiDisabledError | NoEndpointError):
        return Listing([], [])
    if type(error) is AccessError:
        return Listing([], [], [title], f"{error.message} {error.hint or ''}".strip())
    return Listing([], [title])
