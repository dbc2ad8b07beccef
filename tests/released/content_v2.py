"""What the files and the spool in `v2/` were given. Neither they nor these values may ever change.

The files have the first part. The spool has a pending cut of the second, and the third as batches.
"""

import numpy as np

from rolloutd import Column
from tests.released.content_v1 import METADATA, PARTS, _bits, _transitions

__all__ = ["METADATA", "PARTS"]

# By the first part of a stream's name.
OUTPUTS = {"parquet": {}, "json": {"format": "json"}, "sparse": {"new_obs": "sparse"}}


def _cameras(rows):
    """JPEG gives a frame of one grey back exactly, at a quality of 100."""
    columns = _transitions(rows, (8, 8, 3))
    for name in ("obs", "new_obs"):
        greys = columns[name][:, 0, 0, 0].tolist()
        # Two of the wrist's frames fill a page.
        noise = {"wrist": _bits(greys, "u1", 80, 80, 3), "depth": _bits(greys, "u2", 5, 7)}
        columns[name] = {"top": columns[name], **noise, "pose": _bits(greys, "f4", 2, 2)}
    views = np.fromiter((_bits([row], "u1", row % 3, 4, 4)[0] for row in rows), object)
    return columns | {"views": views, "grid": _bits(rows, "i2", 2, 3)}


def _changing(rows):
    """The second part gains a column, and the third widens one and leaves one out."""
    part, columns = min(rows.start // 6, 2), _transitions(rows, (4,))
    columns["score"] = np.array(rows, np.float32) if part < 2 else np.array(rows) + 0.1
    if part:
        columns["value"] = np.array(rows)
    if part == 2:
        del columns["actions"]
    return columns


def _late_camera(rows):
    return {"index": np.array(rows)} | ({"side": _bits(rows, "u1", 6, 6, 4)} if rows.start else {})


_PNG = Column(codec="png")
_CODECS = {
    "obs": {"top": Column(codec="jpeg", quality=100), "wrist": _PNG, "depth": _PNG},
    "views": Column("uint8", (4, 4), ragged=True, codec="png"),
}
_KINDS = {
    "cameras": ({"columns": _CODECS}, {None: _cameras}),
    # Large enough for the writer's pages to reach the files.
    "pages": ({}, {None: lambda rows: _transitions(rows, (3, 512, 512))}),
    "changing": ({"evolve": True}, {None: _changing}),
    "late": ({"evolve": True, "columns": {"side": _PNG}}, {None: _late_camera}),
}
_NAMES = [*(f"parquet/{kind}" for kind in _KINDS), "sparse/cameras", "sparse/pages", "json/changing"]
# Each stream's options for its writer, and by module the function that gives its rows.
STREAMS = {name: _KINDS[name.partition("/")[2]] for name in _NAMES}
LABELLED = "parquet/changing"


def labels(rows):
    return {row // 3: {"score": (row, "a")} for row in rows if row % 3 == 0} | {f"text-{rows.start}": {"n": rows.stop}}


def kept_rows(rows):
    """The rows of the streams that have had upkeep, which are under `v2/upkeep/`."""
    columns = _cameras(rows)
    return {name: columns[name] for name in ("obs", "new_obs", "rewards", "terminateds", "truncateds", "eps_id", "t")}


KEPT_CODECS = {"obs": _CODECS["obs"]}
