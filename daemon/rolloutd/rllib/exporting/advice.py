"""Naming the columns that stop RLlib's new stack from training, with the option that leaves them out."""

import shlex
from collections.abc import Collection

from rolloutd.columns.layout import ARROW_DTYPES, Array, Bytes, Node, Optional, Ragged, describe, walk
from rolloutd.export.job import ExportSource, Job


def note_untrainable(job: Job, source: ExportSource, columns: Collection[str], also: tuple[type, ...] = ()) -> None:
    """`also` are the kinds of node that stop it in this format alone."""
    broken = [name for name in columns if any(_stops_rllib(node, also) for node in walk(source.nodes[name]))]
    if broken:
        listed = ", ".join(f"{name} ({describe(source.nodes[name])})" for name in broken)
        others = shlex.quote(",".join(name for name in source.columns if name not in broken))
        job.notes.append(
            f"RLlib's new stack cannot train from {source.title} with {listed}. To leave those out: --columns {others}"
        )


def note_optional(job: Job, source: ExportSource, columns: Collection[str], form: str = "") -> None:
    """`form` says what else the format does to such columns."""
    if optional := [name for name in columns if isinstance(source.nodes[name], Optional)]:
        job.notes.append(
            f"Rows of {source.title} have None where they lack {', '.join(optional)}, and RLlib cannot train from "
            f"None.{form} Leave those columns out with --columns, or those rows with "
            f"--having {shlex.quote(','.join(optional))}"
        )


def _stops_rllib(node: Node, also: tuple[type, ...]) -> bool:
    return isinstance(node, (Ragged, Bytes, *also)) or (isinstance(node, Array) and node.dtype not in ARROW_DTYPES)
