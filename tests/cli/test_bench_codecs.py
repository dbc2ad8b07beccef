import json
import re

from tests.support.daemons import cli

QUICK = ("bench", "--codecs", "--rounds", 1, "--scale", 0.01)


def test_each_codec_has_both_speeds_and_a_ratio():
    result = cli(*QUICK, "--data", "vector")
    assert (result.returncode, result.stderr) == (0, "")
    assert re.match(r"vector +compress MB/s +decompress MB/s +ratio\n", result.stdout)
    assert re.findall(r"^  (\w+) +[\d,]+ +[\d,]+ +[\d.]+$", result.stdout, re.MULTILINE) == ["lz4", "zstd", "packed"]


def test_images_shrink_and_random_vectors_do_not():
    ratios = {(row["data"], row["codec"]): row["ratio"] for row in json.loads(cli(*QUICK, "--json").stdout)}
    assert ratios["image", "zstd"] > ratios["image", "lz4"] > ratios["image", "packed"] > 5
    assert 1.2 > ratios["vector", "lz4"] > ratios["vector", "packed"] > 0.7


def test_options_for_a_daemon_are_refused():
    result = cli(*QUICK, "--producers", 3)
    assert result.returncode == 2
    assert "leave out --producers" in result.stderr
