"""What every export shares, Minari, LeRobot, and videos of episodes. RLlib's formats are in `rllib/exporting/`."""
