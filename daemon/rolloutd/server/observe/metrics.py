"""What Prometheus sees. No label ever names a producer, an episode or a file."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib.metadata import version
from time import monotonic

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, disable_created_metrics
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from rolloutd.protocol.messages import REASONS

# A sync takes a tenth of a millisecond on NVMe, and backpressure takes seconds.
_LATENCIES = (0.0002, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 30)
_MAX_ERROR_LENGTH = 1000

_COUNTERS = {
    "samples": "Samples acknowledged.",
    "received_bytes": "Bytes of acknowledged batches, as buffers with no codec.",
    "published_samples": "Samples in published files.",
    "published_bytes": "Bytes of published files.",
    "published_raw_bytes": "Bytes that the samples in published files take as arrays.",
    "published_files": "Files published.",
    "labels": "Episode labels acknowledged.",
    "episodes": "Episodes that have ended.",
    "measured_episodes": "Ended episodes whose return and length are known.",
    "episode_steps": "Steps of measured episodes.",
    "episode_gains": "Sum of the positive returns of measured episodes.",
    "episode_losses": "Sum of the negative returns of measured episodes, without its sign.",
    "uncounted_samples": "Samples that the episode metrics have left out.",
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
    "unpublished_age_seconds": "Time since the oldest unpublished sample was acknowledged.",
    "max_file_age_seconds": "The stream's output.max_file_age.",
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


@dataclass(eq=False)
class _BeforeScrape(Collector):
    """Collectors run in the order of their registering, so the first can bring the others up to date."""

    update: Callable[[], None]

    def collect(self) -> Iterable[Metric]:
        self.update()
        return ()


class Metrics:
    def __init__(self, before_scrape: Callable[[], None] = lambda: None) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = registry = CollectorRegistry()
        registry.register(_BeforeScrape(before_scrape))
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
        self.spool_bytes = Gauge("rolloutd_spool_bytes", "Bytes that the daemon keeps in the spool.", registry=registry)
        self.spool_max_bytes = Gauge("rolloutd_spool_max_bytes", "spool.max_size.", registry=registry)
        self.disk_free_bytes = Gauge(
            "rolloutd_spool_disk_free_bytes", "Free bytes on the spool's filesystem.", registry=registry
        )
        self.disk_size_bytes = Gauge(
            "rolloutd_spool_disk_size_bytes", "Size of the spool's filesystem.", registry=registry
        )
        self.workers = Gauge("rolloutd_workers", "Threads of a pool.", ["pool"], registry=registry)
        self.worker_busy_seconds = Counter(
            "rolloutd_worker_busy_seconds", "Time that a pool's threads have worked.", ["pool"], registry=registry
        )
        self.connections = Gauge("rolloutd_connections", "Clients connected.", registry=registry)
        self.last_reload_successful = Gauge(
            "rolloutd_config_last_reload_successful", "0 if the last reload failed, else 1.", registry=registry
        )
        self.last_reload_successful.set(1)
        release = Gauge("rolloutd_build_info", "Always 1, with the release.", ["version"], registry=registry)
        release.labels(version("rolloutd")).set(1)

    def remove(self, stream: str) -> None:
        for family in (*self.counters.values(), *self.gauges.values()):
            family.remove(stream)


class StreamMetrics:
    """One stream's series. Each exists from the stream's start, so that a rate over it has a zero to start at."""

    def __init__(self, metrics: Metrics, stream: str) -> None:
        self.stream = stream
        # `status` shows what went wrong last, and when.
        self.last_error: tuple[str, float] | None = None
        counts = {name: Count(counter.labels(stream)) for name, counter in metrics.counters.items()}
        self.samples = counts["samples"]
        self.received_bytes = counts["received_bytes"]
        self.published_samples = counts["published_samples"]
        self.published_bytes = counts["published_bytes"]
        self.published_files = counts["published_files"]
        self.published_raw_bytes = counts["published_raw_bytes"]
        self.episodes = counts["episodes"]
        self.measured_episodes = counts["measured_episodes"]
        self.episode_steps = counts["episode_steps"]
        self.episode_gains = metrics.counters["episode_gains"].labels(stream)
        self.episode_losses = metrics.counters["episode_losses"].labels(stream)
        self.uncounted_samples = counts["uncounted_samples"]
        self.labels = counts["labels"]
        self.resent_batches = counts["resent_batches"]
        self.dropped_samples = counts["dropped_samples"]
        self.lost_samples = counts["lost_samples"]
        self.spool_damage = counts["spool_damage"]
        self.spool_errors = counts["spool_errors"]
        self.publish_errors = counts["publish_errors"]
        self.producers = metrics.gauges["producers"].labels(stream)
        self.unpublished_samples = metrics.gauges["unpublished_samples"].labels(stream)
        self.unpublished_age = metrics.gauges["unpublished_age_seconds"].labels(stream)
        self.max_file_age = metrics.gauges["max_file_age_seconds"].labels(stream)
        self.backpressure = metrics.gauges["backpressure"].labels(stream)

    def note_error(self, text: str) -> None:
        self.last_error = text[:_MAX_ERROR_LENGTH], monotonic()
