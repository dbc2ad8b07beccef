"""Thrift's compact protocol, as far as writing Parquet's headers and footer takes it."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import TypeAlias

# A type's number, and the value's bytes.
Value: TypeAlias = tuple[int, bytes]

_TRUE, _FALSE, _I8, _I32, _I64, _BINARY, _LIST, _STRUCT = 1, 2, 3, 5, 6, 8, 9, 12
_BYTES = [bytes([number]) for number in range(256)]


def varint(number: int) -> bytes:
    out = bytearray()
    while number > 0x7F:
        out.append(number & 0x7F | 0x80)
        number >>= 7
    out.append(number)
    return bytes(out)


def boolean(value: bool) -> Value:
    """A bool as a struct's field, where the field's type holds the value."""
    return _TRUE if value else _FALSE, b""


def i8(number: int) -> Value:
    return _I8, bytes([number])


# Sizes and counts repeat from one row group to the next.
@lru_cache(maxsize=1024)
def i32(number: int) -> Value:
    if not -(1 << 31) <= number < 1 << 31:
        raise ValueError(f"{number} is more than Parquet can count in a page")
    return _I32, varint(number << 1 ^ number >> 31)


@lru_cache(maxsize=1024)
def i64(number: int) -> Value:
    return _I64, varint(number << 1 ^ number >> 63)


def binary(data: bytes) -> Value:
    return _BINARY, varint(len(data)) + data


def list_of(items: Sequence[Value]) -> Value:
    kind = items[0][0] if items else _STRUCT
    head = bytes([len(items) << 4 | kind]) if len(items) < 15 else bytes([0xF0 | kind]) + varint(len(items))
    return _LIST, b"".join([head, *(data for _, data in items)])


def struct(fields: Mapping[int, Value | None]) -> Value:
    """`fields` are keyed by their ids, which rise in steps of at most 15. None leaves a field out."""
    parts: list[bytes] = []
    last = 0
    for number, field in fields.items():
        if field is not None:
            parts += _BYTES[(number - last) << 4 | field[0]], field[1]
            last = number
    return _STRUCT, b"".join(parts) + b"\0"
