"""The files that rolloutd publishes. docs/file-format.md describes them."""
