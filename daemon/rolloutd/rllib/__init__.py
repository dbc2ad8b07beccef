"""RLlib's helper functions under their own names, and the hooks that send its sampling to the daemon."""
