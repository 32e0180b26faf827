"""Trees: nested lists, tuples and dicts. Anything else is a leaf, except None, which is empty."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

Tree: TypeAlias = Any
Path: TypeAlias = tuple[Any, ...]
_CONTAINERS = (dict, list, tuple)


def leaves_with_paths(tree: Tree, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each leaf, with the keys and indices that lead to it."""
    if isinstance(tree, _CONTAINERS):
        for key, branch in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from leaves_with_paths(branch, (*path, key))
    elif tree is not None:
        yield path, tree


def leaves(tree: Tree) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found


def map_leaves(function: Callable[[Any], Any], tree: Tree) -> Tree:
    """A tree of the same structure, with `function` applied to each leaf."""
    if not isinstance(tree, _CONTAINERS):
        return None if tree is None else function(tree)
    if isinstance(tree, dict):
        return {key: map_leaves(function, branch) for key, branch in tree.items()}
    branches = [map_leaves(function, branch) for branch in tree]
    return getattr(tree, "_make", type(tree))(branches)  # a namedtuple has _make


def rebuild(tree: Tree, new_leaves: Iterable[Any]) -> Tree:
    """A tree of the same structure that holds `new_leaves`."""
    remaining = iter(new_leaves)
    return map_leaves(lambda _: next(remaining), tree)


def leaves_like(model: Tree, tree: Tree, role: str) -> list[Any]:
    """What `tree` holds at the place of each of `model`'s leaves."""
    if not isinstance(model, _CONTAINERS):
        return [] if model is None else [tree]
    keys = model.keys() if isinstance(model, dict) else range(len(model))
    if isinstance(model, dict):
        matches = isinstance(tree, dict) and tree.keys() == keys
    else:
        matches = isinstance(tree, list | tuple) and len(tree) == len(model)
    if not matches:
        raise ValueError(f"The {role} must be a {type(model).__name__} with entries {list(keys)}.")
    return [leaf for key in keys for leaf in leaves_like(model[key], tree[key], role)]
