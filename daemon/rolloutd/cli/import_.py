"""`rolloutd import`."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING

import click
import msgspec

from rolloutd import names
from rolloutd.cli import options
from rolloutd.cli.printing import counted, print_json, print_lines, progress, warn
from rolloutd.cli.reading import json_flag, parse_option, plain_messages
from rolloutd.config import Config, redact_url

if TYPE_CHECKING:
    from rolloutd.rllib.importing.importer import ImportOutcome


@click.command("import")
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@click.option("--stream", required=True, metavar="NAME", help="The stream to make, or to add to.")
@options.settings(only=("output", "max_num_samples_per_file", "max_file_size", "compression", "new_obs"))
@click.option("--skip-bad", is_flag=True, help="Leave out bad records, and list them.")
@click.option("--storage-option", multiple=True, metavar="KEY=VALUE", help="For every URL's driver; may be repeated.")
@click.option("--source-option", multiple=True, metavar="KEY=VALUE", help="For the sources' driver, in place of those.")
@json_flag
def command(
    sources: Sequence[str],
    stream: str,
    config: Config,
    skip_bad: bool,
    storage_option: Sequence[str],
    source_option: Sequence[str],
    as_json: bool,
) -> None:
    """Turn RLlib's offline data into a stream of Parquet files, with no daemon.

    SOURCE is a folder, a file, a glob or a URL. Run it again after an interruption, or with more sources: it adds
    only what the stream lacks.
    """
    from rolloutd.rllib.importing.importer import Importer
    from rolloutd.rllib.importing.target import ImportTarget
    from rolloutd.table.location import resolve

    output, given = config.output_for(names.check_stream(stream)), dict(map(parse_option, storage_option))
    output = msgspec.structs.replace(output, format="parquet", storage_options=output.storage_options | given)
    places = []
    for source in sources:
        # The options in the settings are meant for the output's driver, so other drivers do not get them.
        shared = output.storage_options if _scheme(source) == _scheme(output.path) else given
        places += resolve(source, dict(map(parse_option, source_option)) or shared)
    with plain_messages(), progress() as stages:
        target = ImportTarget(stream, output)
        outcome = Importer(target, skip_bad, warn, stages).run(places)
    if as_json:
        print_json({"path": redact_url(target.folder), **asdict(outcome)})
    else:
        print_lines(_lines(outcome, redact_url(target.folder)))


def _scheme(path: str) -> str:
    return path.partition("://")[0] if "://" in path else ""


def _lines(outcome: "ImportOutcome", folder: str) -> list[str]:
    samples, sources = counted(outcome.samples, "sample"), counted(outcome.sources, "source file")
    lines = [f"Imported {samples} from {sources} into {counted(outcome.files, 'file')} in {folder}."]
    lines += [f"Modules: {', '.join(outcome.modules)}."] if outcome.modules else []
    if outcome.present:
        lines.append(f"Left out {counted(outcome.present, 'sample')} that the stream has already, or has dropped.")
    if outcome.skipped:
        lines.append(f"Skipped {counted(outcome.skipped, 'bad record')}.")
    if outcome.torn:
        lines.append(f"Left out the torn end of {counted(outcome.torn, 'file')}.")
    return lines
