"""Columns as callers see them: trees of dicts and tuples. Anything else, a list included, is a leaf."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

KeyPath: TypeAlias = tuple[str | int, ...]


def map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:  # noqa: A001
    """A tree with `function(leaf, *other_leaves)` in place of each leaf. Dicts are matched by key, in any order."""
    if others:
        if isinstance(tree, dict):
            return {key: map(function, inner, *[other[key] for other in others]) for key, inner in tree.items()}
        if isinstance(tree, tuple):
            return tuple([map(function, *inner) for inner in zip(tree, *others, strict=True)])
        return function(tree, *others)
    if isinstance(tree, dict):
        # This runs for every batch that a reader gives, so a plain array is spared the recursive call.
        return {
            key: function(inner) if type(inner) is np.ndarray else map(function, inner) for key, inner in tree.items()
        }
    if isinstance(tree, tuple):
        return tuple([map(function, inner) for inner in tree])
    return function(tree)


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, dict | tuple):
        for inner in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(inner)
    else:
        yield tree


def leaves_with_paths(tree: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Each leaf, with the keys and tuple indexes that lead to it."""
    if isinstance(tree, dict | tuple):
        for key, inner in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from leaves_with_paths(inner, (*path, key))
    else:
        yield path, tree


def at(tree: Any, path: KeyPath) -> Any:
    for key in path:
        tree = tree[key]
    return tree


def concat(trees: Sequence[Any]) -> Any:
    """The rows of all the trees. A single tree is returned as it is."""
    first = trees[0]
    if len(trees) == 1:
        return first
    # Readers call this for every batch, and it would take a sixth longer through `map`.
    if isinstance(first, dict):
        return {key: concat([tree[key] for tree in trees]) for key in first}
    if isinstance(first, tuple):
        return tuple([concat(parts) for parts in zip(*trees, strict=True)])
    return np.concatenate(trees)


def take(tree: Any, rows: NDArray[np.integer]) -> Any:
    """A copy of the given rows. `take` is several times faster than indexing where rows are short."""
    return map(lambda array: array.take(rows, axis=0), tree)
