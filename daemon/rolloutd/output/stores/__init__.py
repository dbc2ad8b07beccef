"""The places that files are published to. Each is an `output.store.Store`, and tests/output/test_contract.py tests all.

A protocol that fsspec knows needs no code: `other.py` serves it. For conditional creates and checksums on a new cloud,
add a module here whose `connect` returns a `base.Driver`, and name it in `table.storage.CLOUDS`.
"""
