"""Removing and rewriting a stream's published files: compaction, drops and retention."""
