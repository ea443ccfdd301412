"""`logs`: finding the log that is meant, on a deployment's hosts or through a service's controller."""

import contextlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass

from tpuctl.deployment.core.deployment import Deployment
from tpuctl.deployment.hosts import logs
from tpuctl.deployment.hosts.controller import Controller
from tpuctl.deployment.hosts.vm import Hosts
from tpuctl.deployment.serving import clients
from tpuctl.errors import UsageError

Log = tuple[str, Iterator[str]]  # its step, and its lines


@dataclass(frozen=True, kw_only=True)
class Wanted:
    step: str | None = None
    model: str | None = None
    worker: str = "0"
    replica: str | None = None
    tail: int | None = None
    follow: bool = False


@contextlib.contextmanager
def opened(deployment: Deployment, wanted: Wanted) -> Iterator[Log]:
    record = deployment.record
    if record.service and wanted.worker == "all":
        raise UsageError(
            "A service's logs are read from one host of each replica.", "Give --worker a number."
        )
    if wanted.replica and not record.service:
        raise UsageError(f"{record.name} is not a service, so it has no replicas.", "Leave out --replica.")
    with Hosts(deployment) as hosts:
        yield (_of_a_service if record.service else _of_one_tpu)(deployment, hosts, wanted)


def _of_one_tpu(deployment: Deployment, hosts: Hosts, wanted: Wanted) -> Log:
    record = deployment.record
    vms = hosts.chosen(wanted.worker)
    task = clients.served(deployment, wanted.model).task if wanted.model else None
    sources = hosts.each(lambda vm: logs.choose(vm, wanted.step, task), vms)
    step = sources[0].label
    others = [server.name for server in record.servers if server.task != sources[0].name]
    if step == "server" and others and not wanted.model:
        deployment.context.say(f"For the log of {' or '.join(others)}, add --model.")
    if step != (wanted.step or "server") or record.sandbox:
        deployment.context.say(f"The {step} log of {record.name}:")
    streams = [
        logs.read(vm, source, wanted.tail, wanted.follow) for vm, source in zip(vms, sources, strict=True)
    ]
    if wanted.worker == "all":
        return step, logs.of_all_hosts({str(n): one for n, one in enumerate(streams)}, wanted.follow)
    return step, streams[0]


def _of_a_service(deployment: Deployment, hosts: Hosts, wanted: Wanted) -> Log:
    controller = Controller(deployment, hosts.head)
    if controller.report():
        return wanted.step or "server", controller.logs(asdict(wanted))
    return "install", logs.read(hosts.head, logs.choose(hosts.head, None), wanted.tail, wanted.follow)
