"""The spool: one checksummed log a stream. Its contents are opaque here. docs/spool-format.md gives the bytes.

A *log* is a run of *segments*, and a segment is a file of *records*.
"""
