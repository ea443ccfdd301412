"""The provider for Google Cloud."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from tpuctl.clock import Clock
from tpuctl.cloud.credentials import Login, account_of
from tpuctl.cloud.firewall import GoogleFirewall
from tpuctl.cloud.gcloud_config import GOOGLE_TPU_ENDPOINT
from tpuctl.cloud.provider import Changes, Listing, Node, Ref, Resource, TpuRequest
from tpuctl.cloud.rest import Rest
from tpuctl.cloud.survey import GoogleSurvey

if TYPE_CHECKING:
    from tpuctl.cloud.tpu_api import TpuApi


class GoogleCloud:
    def __init__(
        self, project: str, endpoint: str, login: Login, clock: Clock, serves_all: bool = False
    ) -> None:
        """`serves_all`: the TPU API's endpoint answers for Google's other APIs too."""
        self._endpoint, self._login = endpoint, login
        self._rest = Rest(project, endpoint, login.credentials, clock, serves_all)

    def account(self) -> str:
        return account_of(self._login, may_ask_google=self._endpoint == GOOGLE_TPU_ENDPOINT)

    def survey(self) -> GoogleSurvey:
        return GoogleSurvey(self._rest)

    def firewall(self) -> GoogleFirewall:
        return GoogleFirewall(self._rest)

    def create(self, request: TpuRequest, before_sending: Callable[[], None]) -> None:
        self._tpu.create(request, before_sending)

    def get(self, ref: Ref) -> Resource | None:
        return self._tpu.get(ref)

    def host_keys(self, ref: Ref, worker: int) -> list[str]:
        return self._tpu.host_keys(ref, worker)

    def delete(self, ref: Ref) -> None:
        self._tpu.delete(ref)

    def change_metadata(self, ref: Ref, changes: Changes) -> Node:
        return self._tpu.change_metadata(ref, changes)

    def list_all(self, zone: str | None = None) -> Listing:
        return self._tpu.list_all(zone)

    @functools.cached_property
    def _tpu(self) -> "TpuApi":
        from tpuctl.cloud.tpu_api import TpuApi

        return TpuApi(self._rest.project, self._endpoint, self._login, self._rest.clock)
