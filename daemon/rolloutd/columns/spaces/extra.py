"""Stand-ins for spaces that gymnasium lacks, so that reading a dataset needs neither Ray nor the user's code.

Those for RLlib's spaces have RLlib's names and attributes.
"""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from rolloutd.errors import UsageError


class Simplex(gymnasium.Space[NDArray[Any]]):
    """Arrays whose last axis is a probability distribution, sampled from a Dirichlet distribution."""

    is_np_flattenable = False

    def __init__(
        self, shape: Sequence[int], concentration: ArrayLike | None = None, dtype: DTypeLike = np.float32
    ) -> None:
        if len(shape) == 0:
            raise UsageError("a Simplex needs a shape with at least one axis")
        super().__init__(shape, dtype)
        self.dim = shape[-1]
        self.concentration = np.ones(self.dim, np.int64) if concentration is None else np.array(concentration)
        if self.concentration.shape != (self.dim,):
            raise UsageError(f"a Simplex of shape {self.shape} needs {self.dim} concentrations")

    def sample(self, mask: Any = None, probability: Any = None) -> NDArray[Any]:
        _refuse_masks(self, mask, probability)
        assert self.shape is not None
        return self.np_random.dirichlet(self.concentration, self.shape[:-1]).astype(self.dtype)

    def contains(self, x: Any) -> bool:
        if not isinstance(x, np.ndarray) or x.shape != self.shape or x.dtype.kind not in "iuf":
            return False
        # Rounding to float16 alone moves a sum by more than the usual tolerance.
        tolerance = 1e-3 if x.dtype == np.float16 else 1e-5
        return bool((x >= 0).all() and (abs(x.sum(axis=-1, dtype=np.float64) - 1) <= tolerance).all())

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Simplex)
            and (self.shape, self.dtype) == (other.shape, other.dtype)
            and np.array_equal(self.concentration, other.concentration)
        )

    def __repr__(self) -> str:
        return f"Simplex({self.shape}, {self.concentration}, {self.dtype})"


class Repeated(gymnasium.Space[list[Any]]):
    """Lists of at most `max_len` members of `child_space`."""

    is_np_flattenable = False

    def __init__(self, child_space: gymnasium.Space[Any], max_len: int) -> None:
        super().__init__()
        self.child_space = child_space
        self.max_len = max_len

    def seed(self, seed: int | None = None) -> Any:
        used = super().seed(seed)
        self.child_space.seed(int(self.np_random.integers(2**31)))
        return used

    def sample(self, mask: Any = None, probability: Any = None) -> list[Any]:
        _refuse_masks(self, mask, probability)
        return [self.child_space.sample() for _ in range(self.np_random.integers(self.max_len + 1))]

    def contains(self, x: Any) -> bool:
        is_list = isinstance(x, list) or (isinstance(x, np.ndarray) and x.ndim > 0)
        return is_list and len(x) <= self.max_len and all(item in self.child_space for item in x)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Repeated) and self.max_len == other.max_len and self.child_space == other.child_space

    def __repr__(self) -> str:
        return f"Repeated({self.child_space}, {self.max_len})"


class FlexDict(gymnasium.spaces.Dict):
    """A `Dict` that may gain keys after it is made. Sampling, membership and equality are those of `Dict`."""

    def __repr__(self) -> str:
        return f"Flex{super().__repr__()}"


class Described(gymnasium.Space[Any]):
    """What was recorded of a custom space. Its code was not, so it cannot sample or test membership."""

    is_np_flattenable = False

    def __init__(
        self, class_name: str, text: str, shape: Sequence[Any] | None = None, dtype: DTypeLike | None = None
    ) -> None:
        super().__init__(shape, dtype)
        self.class_name = class_name
        self.text = text

    def sample(self, mask: Any = None, probability: Any = None) -> Any:
        raise self._only_described()

    def contains(self, x: Any) -> bool:
        raise self._only_described()

    def _only_described(self) -> UsageError:
        return UsageError(
            f"only a description of the custom space {self.class_name} was recorded; "
            "make the space itself to sample from it or to test membership"
        )

    def _fields(self) -> tuple[object, ...]:
        # By name, because NumPy holds float64 equal to None.
        return self.class_name, self.text, self.shape, str(self.dtype)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Described) and self._fields() == other._fields()

    def __repr__(self) -> str:
        return f"Described({self.class_name}: {self.text})"


def _refuse_masks(space: gymnasium.Space[Any], mask: object, probability: object) -> None:
    if mask is not None or probability is not None:
        raise UsageError(f"{type(space).__name__}.sample takes no mask or probability; leave them out")
