"""A checksum of our Parquet footers, in which a wrong offset or type would read as other values.

Parquet has no field for one. It stands in `created_by`, which a tool that writes the file anew replaces.
"""

import re

from zlib_ng.zlib_ng import crc32

_NAME = b"rolloutd version "
# This version is the seal's own. The file's is in its metadata.
UNSEALED = _NAME + b"1 (build 00000000)"
# The seal is found without parsing, which damage can derail. Only the list of column orders follows it.
_SEAL = re.compile(_NAME + rb"\d+ \(build ([0-9a-f]{8})\)\x19.{1,4}(?:\x1c\0\0)+\0.{4}PAR1", re.DOTALL)


def seal(footer: bytes) -> bytes:
    """`footer` has `UNSEALED` as its last text."""
    before, _, after = footer.rpartition(UNSEALED)
    return before + UNSEALED.replace(b"00000000", b"%08x" % crc32(before)) + after


def _find(footer: bytes) -> re.Match[bytes] | None:
    """`footer` reaches to the file's end."""
    return _SEAL.fullmatch(footer, max(0, footer.rfind(_NAME)))


def is_sealed(footer: bytes) -> bool:
    return _find(footer) is not None


def check_seal(footer: bytes) -> None:
    """Another writer's footer passes."""
    found = _find(footer)
    if found and crc32(footer[: found.start()]) != int(found[1], 16):
        raise ValueError("its footer does not match its checksum")
