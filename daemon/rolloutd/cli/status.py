"""`rolloutd status`."""

import sys
import time
from collections.abc import Callable
from functools import partial

import click
import msgspec

from rolloutd import addresses
from rolloutd.cli import options
from rolloutd.cli.logs import printable
from rolloutd.cli.printing import aligned, counted
from rolloutd.client.control import ask
from rolloutd.errors import UnavailableError
from rolloutd.protocol.messages import Report, Status, StreamReport
from rolloutd.units import format_duration, format_size

_TIMEOUT = 10.0
_HEADINGS = ("STREAM", "WRITERS", "SAMPLES", "SAMPLES/S", "PUBLISHED", "WAITING", "OLDEST", "FILES", "SIZE", "OUTPUT")


@click.command("status")
@options.address
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object; with --watch, one a line.")
@click.option("--watch", is_flag=True, help="Go on until Ctrl-C, through restarts of the daemon too.")
@options.duration("--interval", "2s", "The time between two looks of --watch.")
def command(address: str | None, as_json: bool, watch: bool, interval: float) -> None:
    """Show a daemon's streams: their rates, what they have published and what waits, and what went wrong last."""
    look = partial(ask, addresses.candidates(address), Status(), Report, _TIMEOUT)
    if watch:
        _watch(look, as_json, interval)
    else:
        click.echo(msgspec.json.format(_json(look())) if as_json else _text(look()))


def _watch(look: Callable[[], Report], as_json: bool, interval: float) -> None:
    while True:
        try:
            text = _json(look()) if as_json else _text(look())
        except UnavailableError as error:
            text = msgspec.json.encode({"error": str(error)}).decode() if as_json else printable(str(error))
        if not as_json:
            click.clear()
        click.echo(text if as_json or sys.stdout.isatty() else f"{text}\n")
        time.sleep(interval)


def _json(report: Report) -> str:
    fields = msgspec.structs.asdict(report)
    return msgspec.json.encode(fields).decode()


def _text(report: Report) -> str:
    disk = f"{format_size(report.disk_free)} free of {format_size(report.disk_size)}"
    lines = [
        f"rolloutd {report.version}, process {report.pid}, up {_age(report.uptime)}",
        f"socket   {report.socket}",
        *([f"tcp      {report.tcp}"] if report.tcp else []),
        f"spool    {report.spool} ({format_size(report.spool_bytes)} of {format_size(report.spool_max_size)})",
        *([f"disk     {disk}"] if report.disk_size else []),
        f"metrics  {report.metrics or 'off'}",
        "",
        *(_table(report.streams) if report.streams else ["No streams yet."]),
    ]
    for s in report.streams:
        if s.subscribers:
            lines.append(
                f"{s.name}: {counted(s.subscribers, 'subscriber')}, at most {s.subscriber_lag:,} samples behind"
            )
        if s.dropped:
            lines.append(f"{s.name}: writers dropped {s.dropped:,} samples")
        if s.error:
            lines.append(f"{s.name}: {s.error}")
        elif s.last_error:
            lines.append(f"{s.name}: last error, {_age(s.last_error_age or 0)} ago: {s.last_error}")
    return "\n".join(map(printable, lines))


def _table(streams: list[StreamReport]) -> list[str]:
    rows: list[tuple[str, ...]] = [_HEADINGS]
    for s in streams:
        counts = (f"{count:,.0f}" for count in (s.producers, s.samples, s.rate, s.published_samples, s.unpublished))
        oldest = _age(s.unpublished_age) if s.unpublished else "-"
        rows.append((s.name, *counts, oldest, f"{s.published_files:,}", format_size(s.published_bytes), s.output))
    return [line.rstrip() for line in aligned(rows, "<>>>>>>>><")]


def _age(seconds: float) -> str:
    return format_duration(max(1, round(seconds)))
