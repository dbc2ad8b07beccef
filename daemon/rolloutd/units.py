"""Counts, sizes and durations, from and to the text that people write."""

import re
from fractions import Fraction

from rolloutd.errors import ConfigError

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

# The bounds on digits keep `1e999999999` from becoming a number that fills the memory.
_NUMBER = r"(?:[0-9]{1,30}(?:_[0-9]{1,30}){0,9}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})(?:e[+-]?[0-9]{1,2})?"
_QUANTITY = re.compile(rf"\+?({_NUMBER})\s*([a-z]*)")
_DURATION_PART = re.compile(rf"({_NUMBER})\s*([a-z]+)\s*")
_THOUSANDS = re.compile(r"[0-9]{1,3}(?:[,'\s][0-9]{3})+")
# `100.000` is a hundred to some and a hundred thousand to others.
_DOTTED_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}\.[0-9]{3}")

_COUNT_UNITS = {"": 1, "k": 1000, "m": 1_000_000}
# A lone letter is binary, as it is to systemd, Docker and `du`.
_SIZE_UNITS = {"": 1, "b": 1, "byte": 1, "bytes": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgtp", 1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_DURATION_UNITS = {
    name: seconds
    for names, seconds in (
        ("ms msec millisecond milliseconds", Fraction(1, 1000)),
        ("s sec secs second seconds", Fraction(1)),
        ("m min mins minute minutes", Fraction(60)),
        ("h hr hrs hour hours", Fraction(3600)),
        ("d day days", Fraction(86400)),
        ("w week weeks", Fraction(7 * 86400)),
    )
    for name in names.split()
}


class RuleError(ConfigError):
    """A value breaks `rule`, kept apart so that the loader can name the setting and hide a secret."""

    def __init__(self, rule: str, shown: str = "") -> None:
        super().__init__(f"{shown!r} {rule}" if shown else f"the value {rule}")
        self.rule = rule


def _quantity(text: str, units: dict[str, int]) -> Fraction | None:
    text = text.strip().lower()
    if _THOUSANDS.fullmatch(text):
        text = re.sub(r"[^0-9]", "", text)
    match = _QUANTITY.fullmatch(text)
    if not match or match[2] not in units or _DOTTED_THOUSANDS.fullmatch(text):
        return None
    return Fraction(match[1]) * units[match[2]]


def parse_count(text: str) -> int:
    """The whole number in `100000`, `100_000`, `100,000`, `1e5` or `100k`."""
    count = _quantity(text, _COUNT_UNITS)
    if count is None or count.denominator != 1:
        raise RuleError("must be a positive whole number, such as 16, 100_000 or 1e5", text)
    return int(count)


def parse_size(text: str | int) -> int:
    """The bytes in `512MiB` (binary), `512 MB` (decimal) or a bare number, rounded down."""
    size = _quantity(str(text), _SIZE_UNITS)
    if size is None:
        raise RuleError("must be a size, such as 512MiB, 1.5GB or a number of bytes", str(text))
    return int(size)


def parse_duration(text: str | float) -> float:
    """The seconds in `90s`, `5m`, `1h30m` or a bare number."""
    rest = str(text).strip().lower().removeprefix("+")
    if re.fullmatch(_NUMBER, rest):
        return float(Fraction(rest))
    seconds = Fraction(0)
    while (part := _DURATION_PART.match(rest)) and part[2] in _DURATION_UNITS:
        seconds += Fraction(part[1]) * _DURATION_UNITS[part[2]]
        rest = rest[part.end() :]
        if not rest:
            return float(seconds)
    raise RuleError("must be a duration, such as 90s, 5m, 1h30m or a number of seconds", str(text))


def format_size(n: float) -> str:
    """`n` bytes in binary units, rounded to one decimal: `512 MiB`, `1.5 GiB`."""
    if abs(round(n)) < KIB:
        return f"{round(n)} B"
    for unit in ("KiB", "MiB", "GiB", "TiB"):
        n /= KIB
        if abs(round(n, 1)) < KIB:
            return f"{round(n, 1):g} {unit}"
    return f"{round(n / KIB, 1):g} PiB"


def format_duration(seconds: float) -> str:
    """`seconds` rounded to what a reader cares about: `250ms`, `2.5s`, `1h30m`."""
    if seconds < 0:
        return f"-{format_duration(-seconds)}"
    if 0 < round(seconds, 3) < 1:
        return f"{round(seconds * 1000)}ms"
    if round(seconds, 1) < 60:
        return f"{round(seconds, 1):g}s"
    left, text = round(seconds), ""
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60), ("s", 1)):
        count, left = divmod(left, length)
        if count:
            text += f"{count}{unit}"
    return text


def exact_size(n: int) -> str:
    """A short text that `parse_size` reads as exactly `n`."""
    if parse_size(rounded := format_size(n)) == n:
        return rounded
    units = ("TiB", "TB", "GiB", "GB", "MiB", "MB", "KiB", "kB", "B")
    unit = next(unit for unit in units if n % _SIZE_UNITS[unit.lower()] == 0)
    return f"{n // _SIZE_UNITS[unit.lower()]} {unit}"


def exact_duration(seconds: float) -> str:
    """A short text that `parse_duration` reads as exactly `seconds`."""
    rounded = format_duration(seconds)
    return rounded if parse_duration(rounded) == seconds else f"{seconds!r}s"
