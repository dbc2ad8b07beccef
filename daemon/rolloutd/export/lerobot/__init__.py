"""LeRobot's dataset format, version 3. `writing.py` puts the other modules together."""
