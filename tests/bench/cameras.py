"""Two 480x640 cameras at 30 Hz: what each codec costs and saves, and random windows beside LeRobot's."""

import json
import os
import subprocess
import time
from pathlib import Path

import numpy as np

import rolloutd
from tests.bench import rounds
from tests.bench.camera_episodes import FPS, LENGTH, STEPS, errors, frames, sample
from tests.support.scenes import CAMERAS

LEROBOT_PYTHON = Path(__file__).parents[2] / ".tools/lerobot-bench/bin/python"
CODECS = {"no codec": None, "PNG": rolloutd.Column(codec="png"), "JPEG": rolloutd.Column(codec="jpeg", quality=95)}
_PACED_STEPS = 2 * LENGTH
_HOUR = 3600 * FPS / 1e9


def _writer(daemon, stream, codec):
    return rolloutd.Writer(
        stream, daemon.address, columns=codec and {"obs": dict.fromkeys(CAMERAS, codec)}, timeout=600
    )


def _size(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def _paced(codec, seen):
    """Each step has `obs` and `new_obs`. The CPU time is that from the second step until the last file is published."""
    times = []
    with rounds.scratch() as root, rounds.daemon_in(root) as daemon:
        with _writer(daemon, "bench", codec) as writer:
            writer.append(sample(seen, 0)), writer.flush()
            start, server, own = time.perf_counter(), rounds.cpu_seconds(daemon.pid), time.process_time()
            for step in range(1, _PACED_STEPS):
                row = sample(seen, step)
                time.sleep(max(0, start + step / FPS - time.perf_counter()))
                began = time.perf_counter()
                writer.append(row)
                times.append(time.perf_counter() - began)
            writer.publish()
        cores = np.array([rounds.cpu_seconds(daemon.pid) - server, time.process_time() - own]) * FPS / len(times)
        dataset, size = rolloutd.Dataset(f"{root}/output/bench"), _size(f"{root}/output")
        got = dataset.take(range(LENGTH), [f"obs.{camera}" for camera in CAMERAS])
    assert len(dataset) == _PACED_STEPS
    figures = dict(zip(("p50", "p99"), np.percentile(times, [50, 99]) * 1e3, strict=True))
    sizes = {"ratio": 2 * seen[:_PACED_STEPS].nbytes / size, "hour": size / _PACED_STEPS * _HOUR}
    return figures | sizes | {"daemon": cores[0], "writer": cores[1]} | errors(np.stack(list(got.values()), 1), seen)


def _in_lerobots_environment(*arguments):
    command = [LEROBOT_PYTHON, "-m", "tests.bench.camera_loader", *map(str, arguments)]
    result = subprocess.run(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def _windows(root, seen, count):
    with rounds.daemon_in(root) as daemon:
        for name, codec, steps in [
            *((name, codec, STEPS) for name, codec in CODECS.items()),
            ("x10", CODECS["JPEG"], 10 * STEPS),
        ]:
            with _writer(daemon, name.replace(" ", "-"), codec) as writer:
                for step in range(steps):
                    writer.append(sample(seen, step))
        daemon.publish()
    video = _in_lerobots_environment("write", f"{root}/lerobot")
    size = _size(f"{root}/lerobot")
    print(
        f"LeRobot's video: {seen[:STEPS].nbytes / size:.1f} times smaller, {size / STEPS * _HOUR:.1f} GB an hour "
        f"with no new_obs, mean error {video['error']:.2f}, PSNR {video['psnr']:.1f} dB",
        flush=True,
    )
    loaders = {f"rolloutd, {name}": ("rolloutd", f"{root}/output/{name.replace(' ', '-')}") for name in CODECS}
    loaders["rolloutd, JPEG, ten times the data"] = "rolloutd", f"{root}/output/x10"
    loaders |= {f"LeRobot, {backend}": (backend, f"{root}/lerobot") for backend in ("pyav", "torchcodec")}
    os.sync()
    for workers in (0, 2):
        turns = [
            {name: _in_lerobots_environment(*loader, workers) for name, loader in loaders.items()} for _ in range(count)
        ]
        for name in loaders:
            f = rounds.medians([turn[name] for turn in turns])
            print(
                f"windows, {workers} workers, {name}: {f['rate']:.0f} a second, peak {f['peak'] / 1e6:.0f} MB",
                flush=True,
            )


def main(count):
    seen = frames()
    turns = [{name: _paced(codec, seen) for name, codec in CODECS.items()} for _ in range(count)]
    for name in CODECS:
        f = rounds.medians([turn[name] for turn in turns])
        print(
            f"{name}: {f['ratio']:.1f} times smaller, {f['hour']:.0f} GB an hour, mean error {f['error']:.2f}, "
            f"PSNR {f['psnr']:.1f} dB; cores: daemon {f['daemon']:.2f}, writer {f['writer']:.2f}; "
            f"append p50 {f['p50']:.2f} ms, p99 {f['p99']:.2f} ms",
            flush=True,
        )
    with rounds.scratch() as root:
        _windows(root, seen, count)
