"""A simulated arm with two 480x640 cameras. Each take is labelled, or discarded if the arm was bumped.

rolloutd run -- python robot.py
"""

import numpy as np

import rolloutd

HEIGHT, WIDTH = 480, 640
TAKES, MAX_STEPS = 4, 6


class Arm:
    """A gripper in the unit square. Like a camera's driver, it draws each frame into the same buffer."""

    def __init__(self):
        self.frames = {name: np.zeros((HEIGHT, WIDTH, 3), np.uint8) for name in ("top", "wrist")}
        self.position = self.target = np.zeros(2, np.float32)

    def home(self, target):
        self.position, self.target = np.zeros(2, np.float32), np.float32(target)

    def move(self, action):
        self.position = self.position + action

    def observe(self):
        for name, point in (("top", self.position), ("wrist", self.target - self.position)):
            row, column = (np.abs(point) * (HEIGHT - 20, WIDTH - 20)).astype(int)
            self.frames[name][:] = 40
            self.frames[name][row : row + 20, column : column + 20] = 255
        return {**self.frames, "position": self.position}

    def has_arrived(self):
        return bool(np.allclose(self.position, self.target))


def record_takes():
    arm = Arm()
    # A control loop may not stall, so samples that find the buffer full are dropped and counted.
    with rolloutd.Writer("robot/reach", metadata={"robot": "arm-1"}, on_full="drop") as writer:
        for take in range(TAKES):
            arm.home(target=(0.25 * (take + 1), 0.5))
            with writer.episode() as episode:
                for _ in range(MAX_STEPS):
                    action = np.clip(arm.target - arm.position, -0.125, 0.125)
                    episode.append({"obs": arm.observe(), "actions": action})
                    arm.move(action)
                    if arm.has_arrived():
                        break
            if take == 1:  # someone bumped the arm
                episode.discard()
            else:
                episode.label(success=arm.has_arrived(), take=take)
        writer.publish()
        print(f"{writer.dropped} samples dropped")


def review():
    dataset = rolloutd.Dataset("rollouts/robot/reach")
    episode_ids = dataset.read("eps_id")["eps_id"]
    for episode_id in dict.fromkeys(episode_ids.tolist()):
        labels = dataset.labels[episode_id]
        print(f"take {labels['take']}: {np.sum(episode_ids == episode_id)} steps, success={labels['success']}")


if __name__ == "__main__":
    record_takes()
    review()
