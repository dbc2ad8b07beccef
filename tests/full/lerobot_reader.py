"""Runs in LeRobot's environment: `lerobot_reader.py REQUESTS RESULTS`. The first is JSON, and the second a pickle.

Each request has the arguments of `read`.
"""

import json
import pickle
import sys
from pathlib import Path

import numpy as np
import torch
from lerobot.datasets.compute_stats import aggregate_stats
from lerobot.datasets.dataset_tools import delete_episodes
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.utils.feature_utils import dataset_to_policy_features


def read(root, rows=None, without_episodes=None, **options):
    dataset = LeRobotDataset("tests/export", root=root, video_backend="pyav", **options)
    if without_episodes:
        delete_episodes(dataset, without_episodes, output_dir=f"{root}-edited", repo_id="tests/edited")
        return read(f"{root}-edited")
    items = torch.utils.data.default_collate([dataset[row] for row in rows or range(len(dataset))])
    return {key: np.asarray(values) for key, values in items.items()} | {
        "length": len(dataset),
        "stats": aggregate_stats([dataset.meta.stats]),
        "policy_features": {
            name: (feature.type.value, tuple(feature.shape))
            for name, feature in dataset_to_policy_features(dataset.meta.features).items()
        },
    }


if __name__ == "__main__":
    requests = json.loads(sys.argv[1])
    Path(sys.argv[2]).write_bytes(pickle.dumps({name: read(**request) for name, request in requests.items()}))
