"""Telling a TPU that its batch lives. `limits.idle` alone would not end one whose server is not running."""

import contextlib

from tpuctl.clock import Clock
from tpuctl.deployment.core.deployment import Deployment
from tpuctl.deployment.hosts.vm import Vm
from tpuctl.state.record import Record

ABANDONED_SECONDS = 600  # without a beat, after which a TPU that nobody uses deletes itself
_BEAT_SECONDS = 60


class Heart:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._beat_at: dict[str, float] = {}  # by TPU
        self._gaps: dict[str, float] = {}  # before the last beat, which may have come too late

    def beat(self, deployment: Deployment) -> None:
        """Send a beat if one is due, from the moment that the VM can be reached."""
        record = deployment.record
        if not (record.hosts and record.hosts[0].host_key) or record.loss:
            return
        tpu = record.hosts[0].resource_id
        if tpu not in self._beat_at or self._silence(tpu) >= _BEAT_SECONDS:
            with contextlib.closing(Vm(deployment, 0, resource_id=tpu)) as vm:
                vm.agent.heartbeat(ABANDONED_SECONDS)
            self._gaps[tpu] = self._silence(tpu)
            self._beat_at[tpu] = self._now()

    def has_missed(self, tpu: str, record: Record) -> bool:
        """Whether a TPU has just had no word for so long that it may have deleted itself."""
        longest = min(ABANDONED_SECONDS, record.idle_limit or ABANDONED_SECONDS)
        return max(self._silence(tpu), self._gaps.get(tpu, 0)) >= longest

    def _silence(self, tpu: str) -> float:
        return self._now() - self._beat_at[tpu] if tpu in self._beat_at else 0

    def _now(self) -> float:
        """Return the wall time, which also runs while a laptop sleeps."""
        return self._clock.local_time().timestamp()
