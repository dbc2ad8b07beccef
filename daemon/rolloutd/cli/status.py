"""`rolloutd status`."""

from typing import TYPE_CHECKING

import click
import msgspec

from rolloutd import addresses
from rolloutd.cli import options
from rolloutd.cli.logs import printable
from rolloutd.config import format_duration, format_size

if TYPE_CHECKING:
    from rolloutd.protocol.messages import Report

_TIMEOUT = 10.0
_HEADINGS = ("STREAM", "WRITERS", "SAMPLES", "PUBLISHED", "WAITING", "FILES", "SIZE", "OUTPUT")


@click.command("status")
@options.address
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def command(address: str | None, as_json: bool) -> None:
    """Show a daemon's streams: what it has acknowledged and published since it started, and what is wrong."""
    from rolloutd.client.control import ask
    from rolloutd.protocol.messages import Report, Status

    report = ask(addresses.candidates(address), Status(), Report, _TIMEOUT)
    if as_json:
        fields = {name: value for name, value in msgspec.to_builtins(report).items() if name != "type"}
        click.echo(msgspec.json.format(msgspec.json.encode(fields)))
    else:
        click.echo("\n".join(map(printable, _lines(report))))


def _lines(report: "Report") -> list[str]:
    lines = [
        f"rolloutd {report.version}, process {report.pid}, up {format_duration(max(1, round(report.uptime)))}",
        f"socket   {report.socket}",
        f"spool    {report.spool} ({format_size(report.spool_bytes)} of {format_size(report.spool_max_size)})",
        f"metrics  {report.metrics or 'off'}",
        "",
    ]
    if not report.streams:
        return [*lines, "No streams yet."]
    rows: list[tuple[str, ...]] = [_HEADINGS]
    for s in report.streams:
        counts = (s.producers, s.samples, s.published_samples, s.unpublished, s.published_files)
        rows.append((s.name, *(f"{count:,}" for count in counts), format_size(s.published_bytes), s.output))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *numbers, output in rows:
        lines.append("  ".join([name.ljust(widths[0]), *map(str.rjust, numbers, widths[1:]), output]))
    lines += [f"{s.name}: writers dropped {s.dropped:,} samples" for s in report.streams if s.dropped]
    return lines + [f"{s.name}: {s.error}" for s in report.streams if s.error]
