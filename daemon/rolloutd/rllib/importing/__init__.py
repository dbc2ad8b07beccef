"""Turning RLlib's files into ours, with no daemon."""
