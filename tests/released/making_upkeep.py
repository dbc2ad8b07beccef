"""Makes `v2/upkeep/`: streams after upkeep or a change, and what readers had saved. Run it after `making`."""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

import rolloutd
from rolloutd.upkeep import dropping
from tests.released import content_v2 as content
from tests.support import upkeep
from tests.support.daemons import Daemon

TARGET = Path(__file__).parent / "v2" / "upkeep"
REPLAY = {"capacity": 10, "alpha": 0.5}


def _save_readers(dataset):
    follower, groups = dataset.follow(timeout=0), dataset.groups("eps_id", 3, timeout=0)
    next(follower), next(groups)
    (TARGET / "follower.cursor").write_text(follower.cursor)
    (TARGET / "groups.cursor").write_text(groups.cursor)
    replay = rolloutd.Replay(dataset, **REPLAY)
    replay.update_priorities(replay.ids, np.arange(1, 11))
    replay.sample(5)
    replay.save(TARGET / "replay.npz")
    then = {"ids": replay.ids.tolist(), "times_drawn": replay.times_drawn.tolist()}
    (TARGET / "replay.json").write_text(json.dumps(then | {"next_ids": replay.sample(20, n_step=2).ids.tolist()}))


def main():
    """Two streams get rows 0 to 5 from one run and 6 to 11 from another, in files of four."""
    TARGET.mkdir()
    with (
        tempfile.TemporaryDirectory() as root,
        contextlib.closing(Daemon(root, output={"max_num_samples_per_file": 4, "new_obs": "sparse"})) as daemon,
        mock.patch("socket.gethostname", return_value="host"),
    ):
        daemon.start()
        for rows in content.PARTS[:2]:
            for name in ("compacted", "dropped"):
                with daemon.writer(name, columns=content.KEPT_CODECS, metadata=content.METADATA) as writer:
                    writer.write(content.kept_rows(rows))
                    writer.label(rows.start // 3, first=rows.start)
        with daemon.writer("changed", evolve=True) as writer:
            for rows in content.PARTS:
                writer.write(content.STREAMS["parquet/changing"][1][None](rows)), writer.publish()
        assert daemon.stop() == 0
        _save_readers(dataset := daemon.dataset("compacted"))
        dataset.filter(eps_id=[1, 2]).save(daemon.output / "saved")
        upkeep.compact(daemon.output / "compacted")
        upkeep.drop(daemon.output / "dropped", dropping.of_run(next(iter(daemon.dataset("dropped").runs))))
        shutil.copytree(daemon.output, TARGET / "output")


if __name__ == "__main__":
    main()
