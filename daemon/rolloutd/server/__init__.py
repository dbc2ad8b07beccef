"""The daemon: its listener, its connections and each stream's pipeline. docs/architecture.md has the map."""
