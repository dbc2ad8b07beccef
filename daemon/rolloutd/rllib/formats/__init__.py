"""RLlib's offline formats, both ways, without Ray."""
