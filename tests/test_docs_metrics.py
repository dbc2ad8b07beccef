"""The table in docs/metrics.md is true to what a daemon serves."""

import re
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

PAGE = Path(__file__).parent.parent / "docs" / "metrics.md"
ROW = re.compile(r"^\| `(rolloutd_\w+)` \| (\w+) \|([^|]*)\|", re.MULTILINE)


def documented():
    return sorted((name, kind, re.findall(r"`(\w+)`", labels)) for name, kind, labels in ROW.findall(PAGE.read_text()))


def served(scrape):
    for family in text_string_to_metric_families(scrape):
        if family.name.startswith("rolloutd_"):
            # The parser takes the suffix off a counter's name, and `le` only tells a histogram's buckets apart.
            name = family.name + ("_total" if family.type == "counter" else "")
            labels = {label for sample in family.samples for label in sample.labels} - {"le"}
            yield name, family.type, sorted(labels)


def test_the_table_has_each_served_metric_once_with_its_type_and_labels(daemon, stream):
    with daemon.writer(stream) as writer:
        writer.append({"x": 1})  # a label shows only once there is a stream

    assert documented() == sorted(served(daemon.scrape()))
