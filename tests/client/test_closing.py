import copy

import pytest

import rolloutd
from tests.support.samples import assert_numbered, numbered


@pytest.mark.parametrize("is_closed_already", [False, True])
def test_close_publishes_on_request(daemon, stream, is_closed_already):
    writer = rolloutd.Writer(stream, daemon.address)
    writer.write(numbered(0, 5))
    if is_closed_already:
        writer.close()
        assert not list(daemon.output.glob(f"{stream}/*"))
    writer.close(publish=True)
    assert_numbered(rolloutd.Dataset(daemon.output / stream).read(), {0: 5})


def test_an_unused_writer_publishes_what_its_copies_have_written(daemon, stream):
    writer = rolloutd.Writer(stream, daemon.address)
    with copy.copy(writer) as workers_copy:
        workers_copy.write(numbered(0, 5))
    writer.close(publish=True)
    assert_numbered(rolloutd.Dataset(daemon.output / stream).read(), {0: 5})


def test_a_writer_with_no_samples_needs_no_daemon_to_close(tmp_path):
    writer = rolloutd.Writer("s", tmp_path / "none.sock", timeout=0.1)
    writer.close(publish=True)
    with pytest.raises(rolloutd.UsageError, match="closed"):
        writer.write(numbered(0, 1))


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_an_async_close_publishes_on_request(daemon, stream, anyio_backend):
    writer = rolloutd.AsyncWriter(stream, daemon.address)
    await writer.write(numbered(0, 5))
    await writer.close(publish=True)
    assert_numbered(rolloutd.Dataset(daemon.output / stream).read(), {0: 5})
