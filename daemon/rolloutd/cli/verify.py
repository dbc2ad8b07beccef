"""`rolloutd verify`."""

import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from rolloutd.cli.printing import aligned, counted, print_json, print_lines, progress
from rolloutd.cli.reading import json_flag, paths_and_credentials

if TYPE_CHECKING:
    from rolloutd.dataset.inspect.verification import Folder


@click.command("verify")
@paths_and_credentials
@json_flag
def command(paths: Sequence[str], storage_options: dict[str, Any], as_json: bool) -> None:
    """Check published files for damage, and for rows that are missing or there twice.

    PATH is a stream's folder, a file, a glob, a URL, or an output path with streams in it. Exits 1 on a finding.
    """
    from rolloutd.dataset.inspect.coverage import cover
    from rolloutd.dataset.inspect.verification import verify
    from rolloutd.table.location import resolve

    with progress() as stages:
        coverage = cover(resolve(paths, storage_options))
        folders = verify(coverage, stages("Verifying", len(coverage.files)))
    findings = [finding for folder in folders for finding in folder.findings]
    if as_json:
        print_json(
            {
                "ok": not findings,
                "files": len(coverage.files),
                "folders": [vars(folder) | {"findings": len(folder.findings)} for folder in folders],
                "findings": [asdict(finding) for finding in findings],
            }
        )
    else:
        print_lines(_lines(folders))
    if findings:
        sys.exit(1)


def _lines(folders: list["Folder"]) -> list[str]:
    rows = [("FILES", "ROWS", "FINDINGS", "FOLDER")]
    rows += [(f"{f.files:,}", f"{f.rows:,}", f"{len(f.findings):,}", f.path) for f in folders]
    findings = [f"{finding.kind}: {finding.message}" for folder in folders for finding in folder.findings]
    files = counted(sum(folder.files for folder in folders), "file")
    verdict = f"{counted(len(findings), 'finding') if findings else 'No findings'} in {files}."
    notes = [
        f"note: {folder.path} marks {counted(folder.dropped_episodes, 'episode')} of which a writer has dropped steps"
        for folder in folders
        if folder.dropped_episodes
    ]
    notes += [
        f"note: {counted(folder.removed_rows, 'row')} of {folder.path} went on purpose, by a drop or by retention"
        for folder in folders
        if folder.removed_rows
    ]
    return [*aligned(rows, ">>><"), "", *findings, *notes, *[""] * bool(findings or notes), verdict]
