"""Decisions drawn from a fuzzer's bytes, and the command line that the harnesses share."""

import random
import sys
import tempfile
from pathlib import Path


class Choices:
    """Once the bytes run out every choice is the first, so the first must be the one that ends a recursion."""

    def __init__(self, data):
        self._data = data
        self._at = 0

    def take(self, count):
        self._at += count
        return self._data[self._at - count : self._at].ljust(count, b"\0")

    def rest(self):
        return self.take(max(0, len(self._data) - self._at))

    def below(self, bound):
        return int.from_bytes(self.take(1 if bound <= 256 else 3), "little") % bound

    def one_of(self, options):
        return options[self.below(len(options))]

    def rarely(self):
        return self.below(16) == 15

    def damage(self, data):
        """`data` with one run of bytes overwritten, put in or cut out, or with its end cut off."""
        at, count = self.below(len(data) + 1), 1 + self.below(40)
        match self.below(5):
            case 0:
                return data[:at] + self.take(1) + data[at + 1 :]
            case 1:
                return data[:at] + self.take(count) + data[at + count :]
            case 2:
                return data[:at] + self.take(count) + data[at:]
            case 3:
                return data[:at] + data[at + count :]
        return data[:at]


def fuzz(harness, seeds=()):
    """Run `harness` under atheris. The arguments are libFuzzer's, such as `-max_total_time=120`, or a crash file."""
    import atheris

    for name, module in list(sys.modules.items()):
        if name.startswith("rolloutd.") or name == harness.__module__:
            for function in _functions(module):
                atheris.instrument_func(function)
    with tempfile.TemporaryDirectory(prefix="rolloutd-corpus-") as corpus:
        generator = random.Random(0)
        for number, seed in enumerate([*seeds, *(generator.randbytes(400) for _ in range(50))]):
            Path(corpus, str(number)).write_bytes(seed)
        is_replay = any(not argument.startswith("-") for argument in sys.argv[1:])
        atheris.Setup([*sys.argv, *([] if is_replay else [corpus])], harness)
        atheris.Fuzz()


def _functions(module):
    own = [value for value in vars(module).values() if getattr(value, "__module__", None) == module.__name__]
    members = [member for value in own if isinstance(value, type) for member in vars(value).values()]
    return {value for value in own + members if type(value) is type(fuzz) and value.__module__ == module.__name__}
