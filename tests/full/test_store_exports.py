import pyarrow.parquet as pq
import yaml

from tests.support.exports import episode, export, publish, refusal
from tests.support.robots import Exported, robot_episode


def test_an_export_goes_to_an_object_store(daemon, stream, server, root, tmp_path):
    folder = publish(daemon, f"ten/{stream}", [episode(0, 25)])
    config = tmp_path / "rolloutd.yaml"
    config.write_text(yaml.safe_dump({"output": {"path": root, "storage_options": server.options()}}))
    arguments = folder, "--format", "parquet", "--output", f"{root}/out", "--max-file-size", "1", "--config", config
    export(*arguments)
    files = sorted(server.fs.find(root))
    assert [file.rpartition("/")[2] for file in files] == [f"part-00000{n}.parquet" for n in range(3)]
    assert pq.read_table(files, filesystem=server.fs)["t"].to_pylist() == list(range(25))
    assert "is not empty" in refusal(*arguments)


def test_a_lerobot_dataset_goes_to_an_object_store(daemon, stream, server, root, tmp_path):
    folder = publish(daemon, stream, [robot_episode(0, 4)])
    config = tmp_path / "rolloutd.yaml"
    config.write_text(yaml.safe_dump({"output": {"path": root, "storage_options": server.options()}}))
    export(folder, "--format", "lerobot", "--fps", 30, "--output", f"{root}/out", "--config", config)
    local = Exported(folder, tmp_path / "out").out
    files = {path.relative_to(local).as_posix(): path.read_bytes() for path in local.rglob("*") if path.is_file()}
    assert {url.partition("/out/")[2]: server.fs.cat_file(url) for url in server.fs.find(root)} == files
