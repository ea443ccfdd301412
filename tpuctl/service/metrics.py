"""Prometheus metrics of a service and its replicas. HAProxy asks for them, once it has checked the key."""

import contextlib
import os
import socketserver
import threading
import typing
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler
from pathlib import Path

from cryptography import x509
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from tpuctl.errors import TpuctlError
from tpuctl.service.home import Home
from tpuctl.service.loop import Loop
from tpuctl.service.replicas import Replicas
from tpuctl.state.service_report import ReplicaState, ReplicaStatus

_PREFIX = "tpuctl_service_"


class Metrics(Collector):
    def __init__(self, home: Home, loop: Loop, replicas: Replicas) -> None:
        self._home = home
        self._loop = loop
        self._replicas = replicas

    def page(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        yield from self._of_the_service()
        yield from self._of_the_replicas()

    def _of_the_service(self) -> Iterator[Metric]:
        progress = self._loop.progress
        ledger = self._loop.ledger
        wanted = self._home.wanted()
        gauges: dict[str, tuple[str, float | None]] = {
            "replicas_target": ("How many replicas are wanted.", progress.target),
            "replicas_max": ("service.replicas.max.", wanted.rules.replicas.max),
            "concurrency": ("service.concurrency.", wanted.rules.concurrency),
            "requests_under_way": ("Requests that replicas have.", progress.under_way),
            "requests_held": ("Requests that wait for a replica.", progress.held),
            "revision": ("The latest revision that has answered.", ledger.serving),
            "update_failed": ("1 if the last update has failed.", ledger.update_failed),
            "halted": ("1 if it buys no TPUs, since they keep failing.", ledger.is_halted),
            "loop_timestamp_seconds": (
                "The loop's last look.",
                progress.seen_at.timestamp() if progress.seen_at else None,
            ),
            "certificate_expiry_timestamp_seconds": (
                "When the public certificate ends.",
                _expiry(wanted.tls),
            ),
        }
        for name, (meaning, value) in gauges.items():
            if value is not None:
                yield GaugeMetricFamily(_PREFIX + name, meaning, float(value))
        states = Counter(dict.fromkeys(typing.get_args(ReplicaState), 0))
        states.update(replica.state for replica in progress.replicas)
        yield _labelled(GaugeMetricFamily, "replicas", "Replicas in each state.", "state", states)
        requests = {replica.name: replica.requests or 0 for replica in progress.replicas}
        yield _labelled(GaugeMetricFamily, "replica_requests", "Requests under way.", "replica", requests)
        by_key = ledger.requests_by(wanted.exposure)
        yield _labelled(CounterMetricFamily, "key_requests", "Each key's inference requests.", "key", by_key)
        # An alert on a counter's increase needs to have seen it at 0.
        totals = {"event preempted": 0, "event crashed": 0, "status 5xx": 0, **ledger.totals}
        for name, meaning, label in (
            ("responses", "Answers, by the class of their status.", "status"),
            ("events", "What `tpuctl events` shows, by its kind.", "event"),
        ):
            counts = {
                key.partition(" ")[2]: count for key, count in totals.items() if key.startswith(f"{label} ")
            }
            yield _labelled(CounterMetricFamily, name, meaning, label, counts)

    def _of_the_replicas(self) -> Iterator[Metric]:
        """Yield the servers' own metrics, each with the name of its replica."""
        serving = [one for one in self._loop.progress.replicas if one.state in ("ready", "draining")]
        families: dict[str, Metric] = {}
        with ThreadPoolExecutor(8) as pool:
            for replica, page in zip(serving, pool.map(self._page_of, serving), strict=True):
                with contextlib.suppress(ValueError):
                    for family in text_string_to_metric_families(page):
                        joined = families.setdefault(
                            family.name, Metric(family.name, family.documentation, family.type)
                        )
                        joined.samples += [
                            sample._replace(labels={**sample.labels, "replica": replica.name})
                            for sample in family.samples
                        ]
        yield from families.values()

    def _page_of(self, replica: ReplicaStatus) -> str:
        with contextlib.suppress(OSError, TpuctlError):
            if (record := self._replicas.record(replica.id)) and record.exposure:
                status, page = self._replicas.get(record.exposure, "/metrics")
                return page if status == 200 else ""
        return ""


def serve(socket: Path, page: Callable[[], bytes]) -> None:
    """Answer on a socket in the background, one scrape at a time."""

    class Handler(BaseHTTPRequestHandler):
        timeout = 30

        def do_GET(self) -> None:
            body = page()
            self.send_response(200)
            self.send_header("Content-Type", CONTENT_TYPE_PLAIN_0_0_4)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: object) -> None:
            pass

    socket.unlink(missing_ok=True)
    server = socketserver.UnixStreamServer(str(socket), Handler)
    os.chmod(socket, 0o660)
    threading.Thread(target=server.serve_forever, daemon=True).start()


def _labelled(
    kind: type[GaugeMetricFamily | CounterMetricFamily],
    name: str,
    meaning: str,
    label: str,
    values: Mapping[str, int],
) -> Metric:
    family = kind(_PREFIX + name, meaning, labels=[label])
    for labelled, value in values.items():
        family.add_metric([labelled], value)
    return family


def _expiry(tls: str | None) -> float | None:
    return x509.load_pem_x509_certificate(tls.encode()).not_valid_after_utc.timestamp() if tls else None
