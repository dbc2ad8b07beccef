"""What Prometheus sees. No label ever names a producer, an episode or a file."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from inspect import get_annotations
from time import monotonic
from typing import Annotated, Any, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, disable_created_metrics
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from rolloutd.protocol.messages import REASONS

# A sync takes a tenth of a millisecond on NVMe, and backpressure takes seconds.
_LATENCIES = (0.0002, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 30)
_MAX_ERROR_LENGTH = 1000


@dataclass(slots=True)
class Count:
    """A counter that `status` can read too."""

    _counter: Counter
    value: int = 0

    def add(self, amount: int = 1) -> None:
        self.value += amount
        self._counter.inc(amount)


@dataclass(eq=False)
class _BeforeScrape(Collector):
    """Collectors run in the order of their registering, so the first can bring the others up to date."""

    update: Callable[[], None]

    def collect(self) -> Iterable[Metric]:
        self.update()
        return ()


class Metrics:
    def __init__(self, before_scrape: Callable[[], None]) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = registry = CollectorRegistry()
        registry.register(_BeforeScrape(before_scrape))
        ProcessCollector(registry=registry)
        counter, gauge = partial(Counter, registry=registry), partial(Gauge, registry=registry)
        self.by_stream: dict[str, Any] = {
            name: (gauge if kind is Gauge else counter)(f"rolloutd_{name}", text, ["stream"])
            for name, (kind, text) in _STREAM_SERIES.items()
        }
        self.refusals = counter("rolloutd_refusals", "Batches, requests and connections refused.", ["reason"])
        for reason in REASONS:
            self.refusals.labels(reason)
        self.ack_seconds = Histogram(
            "rolloutd_acknowledgement_seconds",
            "Time from a batch's arrival to its sync.",
            buckets=_LATENCIES,
            registry=registry,
        )
        self.spool_bytes = gauge("rolloutd_spool_bytes", "Bytes that the daemon keeps in the spool.")
        self.spool_max_bytes = gauge("rolloutd_spool_max_bytes", "spool.max_size.")
        self.disk_free_bytes = gauge("rolloutd_spool_disk_free_bytes", "Free bytes on the spool's filesystem.")
        self.disk_size_bytes = gauge("rolloutd_spool_disk_size_bytes", "Size of the spool's filesystem.")
        self.workers = gauge("rolloutd_workers", "Threads of a pool.", ["pool"])
        self.worker_busy_seconds = counter(
            "rolloutd_worker_busy_seconds", "Time that a pool's threads have worked.", ["pool"]
        )
        self.connections = gauge("rolloutd_connections", "Clients connected.")
        self.last_reload_successful = gauge(
            "rolloutd_config_last_reload_successful", "0 if the last reload failed, else 1."
        )
        self.last_reload_successful.set(1)
        release = gauge("rolloutd_build_info", "Always 1, with the release.", ["version"])
        release.labels(version("rolloutd")).set(1)

    def remove(self, stream: str) -> None:
        for family in self.by_stream.values():
            family.remove(stream)


class StreamMetrics:
    """One stream's series. Each exists from the stream's start, so that a rate over it has a zero to start at.

    Each annotation declares the metric `rolloutd_NAME`, with its kind and its help text.
    """

    samples: Annotated[Count, "Samples acknowledged."]
    received_bytes: Annotated[Count, "Bytes of acknowledged batches, as buffers with no codec."]
    published_samples: Annotated[Count, "Samples in published files."]
    published_bytes: Annotated[Count, "Bytes of published files."]
    published_raw_bytes: Annotated[Count, "Bytes that the samples in published files take as arrays."]
    published_files: Annotated[Count, "Files published."]
    labels: Annotated[Count, "Episode labels acknowledged."]
    episodes: Annotated[Count, "Episodes that have ended."]
    measured_episodes: Annotated[Count, "Ended episodes whose return and length are known."]
    episode_steps: Annotated[Count, "Steps of measured episodes."]
    episode_gains: Annotated[Counter, "Sum of the positive returns of measured episodes."]
    episode_losses: Annotated[Counter, "Sum of the negative returns of measured episodes, without its sign."]
    uncounted_samples: Annotated[Count, "Samples that the episode metrics have left out."]
    resent_batches: Annotated[Count, "Batches that came again and were not stored twice."]
    dropped_samples: Annotated[Count, "Samples that writers with on_full=drop have dropped."]
    lost_samples: Annotated[Count, "Acknowledged samples that damage to the spool has destroyed."]
    spool_damage: Annotated[Count, "Damaged places found in the spool."]
    spool_errors: Annotated[Count, "Failed attempts to write to the spool."]
    publish_errors: Annotated[Count, "Failed attempts to encode or publish a file."]
    retention_removed_samples: Annotated[Count, "Samples that output.retention has dropped."]
    retention_removed_files: Annotated[Count, "Files that output.retention has removed."]
    retention_removed_bytes: Annotated[Count, "Bytes of the files that output.retention has removed."]
    retention_errors: Annotated[Count, "Failed attempts to apply output.retention."]
    producers: Annotated[Gauge, "Writers connected."]
    subscribers: Annotated[Gauge, "Live readers connected."]
    subscriber_lag_samples: Annotated[Gauge, "Samples that the slowest live reader has yet to be sent."]
    subscriber_overruns: Annotated[Counter, "Times that a live reader fell behind the spool, and went to the files."]
    unpublished_samples: Annotated[Gauge, "Samples acknowledged and not yet published."]
    unpublished_age_seconds: Annotated[Gauge, "Time since the oldest unpublished sample was acknowledged."]
    max_file_age_seconds: Annotated[Gauge, "The stream's output.max_file_age."]
    backpressure: Annotated[Gauge, "1 while a full or failing spool takes no batches, else 0."]

    def __init__(self, metrics: Metrics, stream: str) -> None:
        self.stream = stream
        # `status` shows what went wrong last, and when.
        self.last_error: tuple[str, float] | None = None
        for name, (kind, _) in _STREAM_SERIES.items():
            series = metrics.by_stream[name].labels(stream)
            setattr(self, name, kind(series) if kind is Count else series)

    def note_error(self, text: str) -> None:
        self.last_error = text[:_MAX_ERROR_LENGTH], monotonic()


_STREAM_SERIES = {name: get_args(hint) for name, hint in get_annotations(StreamMetrics).items()}
