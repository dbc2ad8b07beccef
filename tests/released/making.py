"""Makes the files and the spool of a new format version: `python -m tests.released.making VERSION`."""

import contextlib
import importlib
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import rolloutd
from tests.support.daemons import Daemon, patched, wait_for

# A pending cut names its file in full. This leads to whichever folder a daemon runs in.
OUTPUT = "/proc/self/cwd/output"

_NEVER_PUBLISHING = """
    import itertools, pathlib, threading
    from rolloutd.output.destination import Destination
    from rolloutd.server import shared
    shared._UPLOAD_THREADS, cuts = 100, itertools.count(1)
    def hang(*_):
        pathlib.Path(f"cut-{next(cuts)}").touch()
        threading.Event().wait()
    Destination.publish = hang
"""


def _write(content, writers, rows):
    for name, writer in writers.items():
        for module, columns in content.STREAMS[name][1].items():
            writer.write(columns(rows), module)
        for episode, labels in content.labels(rows).items() if name == content.LABELLED else ():
            writer.label(episode, **labels)
        writer.flush()


def _open(content, daemon):
    return {
        name: daemon.writer(name, metadata=content.METADATA, **options)
        for name, (options, _) in content.STREAMS.items()
    }


def _fill(content, daemon):
    published, cut, spooled = content.PARTS
    daemon.start(cwd=daemon.root)
    _write(content, writers := _open(content, daemon), published)
    for writer in writers.values():
        writer.close()
    assert daemon.stop() == 0
    files = len([path for path in (daemon.root / "output").rglob("*") if path.suffix in (".parquet", ".json")])

    daemon.start(command=patched(_NEVER_PUBLISHING), cwd=daemon.root)
    _write(content, writers := _open(content, daemon), cut)
    for writer in writers.values():
        with contextlib.suppress(rolloutd.UnavailableError):
            writer.publish(timeout=0.2)
    wait_for((daemon.root / f"cut-{files}").exists, "every table's cut")
    _write(content, writers, spooled)
    daemon.kill()


def recover(content, root, rows):
    """The output, once a daemon with default settings has had the spool in `root` and been given these rows too."""
    with contextlib.closing(Daemon(root, output={"path": OUTPUT})) as daemon:
        daemon.start(cwd=root)
        _write(content, writers := _open(content, daemon), rows)
        for writer in writers.values():
            writer.close()
        assert daemon.stop() == 0
    assert " ERROR " not in daemon.log
    assert not (root / "spool" / "damaged").exists()
    return root / "output"


def main(version):
    content = importlib.import_module(f"tests.released.content_v{version}")
    target = Path(__file__).parent / f"v{version}"
    target.mkdir()
    streams = {f"{name}/*": output for name, output in content.OUTPUTS.items() if output}
    with (
        tempfile.TemporaryDirectory() as root,
        contextlib.closing(Daemon(root, output={"path": OUTPUT}, streams=streams)) as daemon,
        mock.patch("socket.gethostname", return_value="host"),
    ):
        _fill(content, daemon)
        shutil.copytree(f"{root}/output", target / "output")
        shutil.copytree(daemon.spool, target / "spool", ignore=shutil.ignore_patterns("lock", "staging", "owner,*"))


if __name__ == "__main__":
    main(int(sys.argv[1]))
