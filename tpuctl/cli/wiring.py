"""Joining the lifecycle to the real world, or to the sandbox: another endpoint and other credentials."""

import functools
from typing import TYPE_CHECKING

from tpuctl import paths
from tpuctl.clock import Clock
from tpuctl.cloud.provider import Provider, Target
from tpuctl.events import Emit, Notice
from tpuctl.lifecycle.context import Context
from tpuctl.state.store import Store

if TYPE_CHECKING:
    from tpuctl.sandbox.control import Sandbox

SANDBOX_ENDPOINT = "sandbox"  # its port changes each time that it starts


class Wiring:
    def __init__(self, emit: Emit) -> None:
        @functools.cache
        def warn_once(text: str) -> None:
            emit(Notice(text, warning=True))

        store = Store(paths.home(), lambda error: warn_once(f"{error.message} {error.hint}"))
        self.context = Context(store, Clock(), emit, self._provider, "tpuctl.cli.daemon")
        self._providers: dict[tuple[str, str], Provider] = {}
        self._sandbox: Sandbox | None = None

    @property
    def sandbox(self) -> "Sandbox":
        from tpuctl.sandbox.control import Sandbox

        self._sandbox = self._sandbox or Sandbox(paths.home())
        return self._sandbox

    def close(self) -> None:
        if self._sandbox:
            self._sandbox.close()

    def _provider(self, target: Target) -> Provider:
        from tpuctl.cloud import credentials
        from tpuctl.cloud.tpu_api import TpuApi

        endpoint, login = target.endpoint, None
        if target.sandbox:
            from tpuctl.sandbox.control import ACCOUNT

            address = self.sandbox.open()
            endpoint, login = address.endpoint, credentials.with_token(address.token, ACCOUNT, "the sandbox")
        key = (target.project, endpoint)
        if key not in self._providers:
            self._providers[key] = TpuApi(*key, login or credentials.find_login(), self.context.clock)
        return self._providers[key]
