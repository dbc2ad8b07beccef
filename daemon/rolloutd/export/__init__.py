"""What every export shares, and the Minari format. RLlib's formats are in `rllib/exporting/`."""
