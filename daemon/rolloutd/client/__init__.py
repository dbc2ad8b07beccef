"""The side of the rollout process. It imports neither pyarrow nor any of the daemon."""
