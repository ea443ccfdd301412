"""Everything outside that the lifecycle touches, passed in."""

from collections.abc import Callable
from dataclasses import dataclass

from tpuctl.clock import Clock
from tpuctl.cloud.provider import Provider, Target
from tpuctl.events import Emit, Notice
from tpuctl.state.store import Store


@dataclass(frozen=True)
class Context:
    store: Store
    clock: Clock
    emit: Emit
    cloud: Callable[[Target], Provider]
    daemon_module: str  # builds a Context in a background process

    def say(self, text: str) -> None:
        self.emit(Notice(text))

    def warn(self, text: str) -> None:
        self.emit(Notice(text, warning=True))
