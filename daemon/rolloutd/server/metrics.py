"""What Prometheus sees. No label ever names a producer, an episode or a file."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    start_http_server,
)

from rolloutd.config import split_host_port
from rolloutd.errors import InUseError
from rolloutd.protocol.messages import REASONS

# A sync takes a tenth of a millisecond on NVMe, and backpressure takes seconds.
_LATENCIES = (0.0002, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 30)

_COUNTERS = {
    "samples": "Samples acknowledged.",
    "received_bytes": "Bytes of acknowledged batches, as they came over the socket.",
    "published_samples": "Samples in published files.",
    "published_bytes": "Bytes of published files.",
    "published_files": "Files published.",
    "labels": "Episode labels acknowledged.",
    "resent_batches": "Batches that came again and were not stored twice.",
    "dropped_samples": "Samples that writers with on_full=drop have dropped.",
    "lost_samples": "Acknowledged samples that damage to the spool has destroyed.",
    "spool_damage": "Damaged places found in the spool.",
    "spool_errors": "Failed attempts to write to the spool.",
    "publish_errors": "Failed attempts to encode or publish a file.",
}
_GAUGES = {
    "producers": "Writers connected.",
    "unpublished_samples": "Samples acknowledged and not yet published.",
    "backpressure": "1 while a full or failing spool takes no batches, else 0.",
}


@dataclass(slots=True)
class Count:
    """A counter that `status` can read too."""

    _counter: Counter
    value: int = 0

    def add(self, amount: int = 1) -> None:
        self.value += amount
        self._counter.inc(amount)


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.counters = {
            name: Counter(f"rolloutd_{name}", text, ["stream"], registry=registry) for name, text in _COUNTERS.items()
        }
        self.gauges = {
            name: Gauge(f"rolloutd_{name}", text, ["stream"], registry=registry) for name, text in _GAUGES.items()
        }
        self.refusals = Counter(
            "rolloutd_refusals", "Batches, requests and connections refused.", ["reason"], registry=registry
        )
        for reason in REASONS:
            self.refusals.labels(reason)
        self.ack_seconds = Histogram(
            "rolloutd_acknowledgement_seconds",
            "Time from a batch's arrival to its sync.",
            buckets=_LATENCIES,
            registry=registry,
        )
        self.spool_bytes = Gauge("rolloutd_spool_bytes", "Bytes of logs and staged files.", registry=registry)
        self.spool_max_bytes = Gauge("rolloutd_spool_max_bytes", "spool.max_size.", registry=registry)

    def remove(self, stream: str) -> None:
        for family in (*self.counters.values(), *self.gauges.values()):
            family.remove(stream)

    @contextlib.contextmanager
    def serve(self, listen: str | None) -> Iterator[str | None]:
        """Answer scrapes from a thread. Gives the URL."""
        if listen is None:
            yield None
            return
        host, port = split_host_port(listen)
        try:
            server, thread = start_http_server(port, host, self.registry)
        except OSError as error:
            raise InUseError(
                f"cannot serve metrics on {listen}: {error.strerror}; "
                "set metrics.listen (or --metrics) to another address, or to off"
            ) from error
        try:
            yield f"http://{listen.rpartition(':')[0]}:{server.server_port}/metrics"
        finally:
            # `shutdown` waits for the server's next poll, half a second away unless its socket stirs.
            with contextlib.suppress(OSError):
                server.socket.shutdown(2)
            server.shutdown()
            server.server_close()
            thread.join()


class StreamMetrics:
    """One stream's series. Each exists from the stream's start, so that a rate over it has a zero to start at."""

    def __init__(self, metrics: Metrics, stream: str) -> None:
        counts = {name: Count(counter.labels(stream)) for name, counter in metrics.counters.items()}
        self.samples = counts["samples"]
        self.received_bytes = counts["received_bytes"]
        self.published_samples = counts["published_samples"]
        self.published_bytes = counts["published_bytes"]
        self.published_files = counts["published_files"]
        self.labels = counts["labels"]
        self.resent_batches = counts["resent_batches"]
        self.dropped_samples = counts["dropped_samples"]
        self.lost_samples = counts["lost_samples"]
        self.spool_damage = counts["spool_damage"]
        self.spool_errors = counts["spool_errors"]
        self.publish_errors = counts["publish_errors"]
        self.producers = metrics.gauges["producers"].labels(stream)
        self.unpublished_samples = metrics.gauges["unpublished_samples"].labels(stream)
        self.backpressure = metrics.gauges["backpressure"].labels(stream)
