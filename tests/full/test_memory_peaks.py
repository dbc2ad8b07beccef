"""What the daemon holds at once, counted where it calls Arrow and the disk. No test here reads a clock or the RSS."""

import itertools
import json
import os
import random
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest

from tests.support.daemons import patched
from tests.support.raw_client import BYTES, RawClient, batch, cells

MIB = 1 << 20

# The pauses only let work pile up, as it does on a slow disk. Each bound must hold however the threads fall.
COUNTING = """
import json, os, threading, time, weakref
import pyarrow as pa

lock, held = threading.RLock(), {"compressed": 0, "decoded": 0}

def note(name, value):
    with open(os.environ["NOTES"], "a") as notes:
        notes.write(json.dumps([name, value]) + "\\n")

def add(name, size):
    with lock:
        held[name] += size
        note(name, held[name])

def hold(name, buffer, size):
    add(name, size)
    weakref.finalize(buffer, add, name, -size)

class Codec(pa.Codec):
    def compress(self, data, *rest, **options):
        result = super().compress(data, *rest, **options)
        if self.name == "lz4":
            hold("compressed", result, len(data) + len(result))
        return result

    def decompress(self, *arguments, **options):
        result = super().decompress(*arguments, **options)
        hold("decoded", result, len(result))
        time.sleep(0.05)
        return result

def fdatasync(descriptor, real=os.fdatasync):
    note("sync", pa.default_memory_pool().backend_name)
    time.sleep(float(os.environ["SYNC_SECONDS"]))
    real(descriptor)

def posix_fadvise(descriptor, start, size, advice, real=os.posix_fadvise):
    if advice == os.POSIX_FADV_DONTNEED:
        note("released", os.fstat(descriptor).st_size)
    real(descriptor, start, size, advice)

pa.Codec, os.fdatasync, os.posix_fadvise = Codec, fdatasync, posix_fadvise
"""


@pytest.fixture
def start(make_daemon, tmp_path):
    def start(sync_seconds=0, allocator=None, **settings):
        environment = {name: value for name, value in os.environ.items() if name != "ARROW_DEFAULT_MEMORY_POOL"}
        environment |= {"NOTES": str(tmp_path / "notes"), "SYNC_SECONDS": str(sync_seconds)}
        environment |= {"ARROW_DEFAULT_MEMORY_POOL": allocator} if allocator else {}
        return make_daemon(**settings).start(command=patched(COUNTING), env=environment)

    return start


@pytest.fixture
def noted(tmp_path):
    def values(wanted):
        whole_lines = (tmp_path / "notes").read_text().split("\n")[:-1]
        return [value for name, value in map(json.loads, whole_lines) if name == wanted]

    return values


def send(client, frames):
    """The reply that ends the exchange: a refusal, or the last frame's acknowledgement."""
    with client:
        client.send(b"".join(frames))
        while (reply := client.receive())["type"] == "ack" and reply["sequence"] < len(frames):
            pass
        return reply["type"]


def send_to_streams(daemon, count, node, frames):
    clients = [RawClient(daemon.address).join(f"s{number}", {"x": node}) for number in range(count)]
    with ThreadPoolExecutor(count) as threads:
        return set(threads.map(lambda client: send(client, frames), clients))


@pytest.mark.parametrize(
    ("size", "settings"),
    [(16 * MIB, {"max_memory": "4GiB", "workers": 2}), (3 * MIB, {"max_memory": "4MiB"})],
    ids=["by the threads for large bodies", "by max_memory"],
)
def test_small_frames_that_decode_to_much_are_held_to_one_at_a_time(start, noted, size, settings):
    # The value's length is wrong, so the frame is decoded and refused, and no encoder decodes it again.
    frame = batch([bytes(4), bytes(size)], codec="lz4")
    assert len(frame) < size // 100
    assert send_to_streams(start(**settings), 8, BYTES, [frame]) == {"refused"}
    assert size <= max(noted("decoded")) < 2 * size


def test_a_body_and_its_compressed_copy_both_count_against_max_memory(start, noted):
    body = random.Random(0).randbytes(3 * MIB // 8) + bytes(MIB // 8)
    frames = [batch(cells(body), sequence=number) for number in range(1, 9)]
    assert send_to_streams(start(sync_seconds=0.3, max_memory="32MiB"), 6, BYTES, frames) == {"ack"}
    # Frames have three eighths of it, and one is admitted while any of that is left.
    assert 2 * len(body) < max(noted("compressed")) <= 12 * MIB + 2 * len(body)


def test_one_sync_takes_batches_by_their_decoded_size(start, noted):
    daemon = start(sync_seconds=0.1, max_memory="4GiB")
    client = RawClient(daemon.address).join("s", {"x": BYTES})
    before = len(noted("sync"))
    frames = [batch(cells(bytes(3 * MIB)), codec="lz4", sequence=number) for number in range(1, 41)]
    assert send(client, frames) == "ack"
    assert len(noted("sync")) - before >= 40 * 3 / 16


@pytest.mark.parametrize("asked", [None, "system"])
def test_buffers_come_from_jemalloc_unless_another_allocator_is_asked_for(start, noted, asked):
    if "jemalloc" not in pa.supported_memory_backends():
        pytest.skip("this build of pyarrow has no jemalloc")
    assert send_to_streams(start(allocator=asked), 1, BYTES, [batch(cells(b"a"))]) == {"ack"}
    assert noted("sync")[-1] == (asked or "jemalloc")


def test_a_staged_file_leaves_the_page_cache_while_it_is_written(start, noted):
    daemon = start()
    frames = [batch(cells(random.Random(number).randbytes(MIB)), sequence=number) for number in range(1, 33)]
    assert send_to_streams(daemon, 1, BYTES, frames) == {"ack"}
    daemon.publish()
    (file,) = daemon.files("s0")
    sizes = [0, *noted("released"), file.stat().st_size]
    assert max(after - before for before, after in itertools.pairwise(sizes)) < 12 * MIB
