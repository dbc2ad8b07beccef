"""`rolloutd inspect`."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from rolloutd.cli.printing import print_json, print_lines, progress
from rolloutd.cli.reading import json_flag, paths_and_credentials, union_flag
from rolloutd.errors import DatasetError, VersionError

if TYPE_CHECKING:
    from rolloutd.progress import Stages
    from rolloutd.table.location import Place


@click.command("inspect")
@paths_and_credentials
@json_flag
@union_flag
@click.option("--plot", metavar="FILE", help="Draw returns and frames into a .png, .svg or .pdf.")
@click.option("--by", metavar="KEY", help="Compare runs by a key of their metadata, such as seed or config.lr.")
def command(
    paths: Sequence[str], storage_options: dict[str, Any], as_json: bool, union: bool, plot: str | None, by: str | None
) -> None:
    """Show what published files hold: columns, sizes, runs, labels and episodes.

    PATH is a stream's folder, a file, a glob or a URL, ours or RLlib's. Of an output path it lists the streams.
    """
    from rolloutd.cli import summary
    from rolloutd.dataset.catalog import Catalog
    from rolloutd.dataset.inspect.comparison import compare
    from rolloutd.dataset.inspect.statistics import survey
    from rolloutd.dataset.records import why_empty
    from rolloutd.table.location import resolve

    if plot is not None:
        _check_plot(plot)
    with progress() as stages:
        sources = resolve(paths, storage_options)
        catalog = Catalog(sources, union=union).refreshed()
        streams = [] if plot or by or catalog.files else _list(sources, stages)
        if not streams:
            if not (catalog := catalog.refreshed(allow_empty=False)).files:
                raise why_empty(sources[0])
            found = survey(catalog.tables(), catalog.labels, catalog.dropped, stages)
            compared = None if by is None else compare(found, by)
            if plot is not None:
                from rolloutd.cli.plot import draw, draw_comparison, save

                stages("Drawing", 1)
                save(draw_comparison(found, compared) if compared else draw(found), plot)
    if not streams and compared:
        if as_json:
            print_json({"by": by, "groups": list(map(asdict, compared.groups))})
        else:
            print_lines(summary.of_comparison(compared))
    elif as_json:
        print_json({"folders": streams} if streams else asdict(found.statistics))
    else:
        print_lines(summary.of_streams(streams) if streams else summary.of_dataset(found.statistics))
    if any(stream["error"] for stream in streams):
        raise click.ClickException("not every stream can be read; `rolloutd verify` finds all that is wrong")


def _check_plot(path: str) -> None:
    """This runs before the reading, which may take long."""
    try:
        from rolloutd.cli.plot import formats
    except ImportError as error:
        raise click.ClickException(f"--plot needs matplotlib ({error}); run `pip install 'rolloutd[plot]'`") from error
    if os.path.splitext(path)[1][1:].lower() not in formats():
        raise click.BadParameter(
            "end the name in the picture's format, such as .png, .svg or .pdf", param_hint="--plot"
        )
    if not os.path.isdir(folder := os.path.dirname(path) or "."):
        raise click.BadParameter(f"there is no folder {folder}; create it first", param_hint="--plot")


def _list(roots: Sequence["Place"], stages: "Stages") -> list[dict[str, Any]]:
    """The streams under output paths, from their footers alone."""
    from rolloutd.dataset.catalog import Catalog
    from rolloutd.dataset.inspect import sizes
    from rolloutd.dataset.records import why_empty
    from rolloutd.table.listing import is_labels, streams_below

    def entry(name: str, folder: "Place", error: Exception | None = None) -> dict[str, Any]:
        figures = dict.fromkeys(("files", "samples", "stored_bytes", "modules"))
        return {"name": name, "path": str(folder), **figures, "error": error and str(error).strip()}

    listed: list[dict[str, Any]] = []
    found = []
    for root in roots:
        below = list(streams_below(root, lambda folder, error: listed.append(entry(folder.name, folder, error))))
        if not below and not listed:
            raise why_empty(root)
        found += [(name, folder) for name, folder in below if not is_labels(folder)]
    advance = stages("Reading footers", len(found))
    for name, folder in found:
        try:
            tables = Catalog([folder]).refreshed().tables()
            figures = {
                "files": sum(len(table.files) for table in tables.values()),
                "samples": sum(map(len, tables.values())),
                "stored_bytes": sum(sizes.measure(table, lambda _: None).files for table in tables.values()),
                "modules": [module for module in tables if module],
            }
            listed.append(entry(name, folder) | figures)
        except (DatasetError, VersionError) as error:
            listed.append(entry(name, folder, error))
        advance(1)
    return listed
