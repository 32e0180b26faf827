"""The rows that `fit` works on: checked, weighted, split and shuffled."""

import inspect
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_mlp.engine.dispatch import Array, Value
from tinygrad_mlp.nn.data import as_numbers, require_finite
from tinygrad_mlp.nn.losses import class_weights
from tinygrad_mlp.ops.softmax import class_mask
from tinygrad_mlp.train.step import Loss

_CONVERTED_AT_ONCE = 1 << 16  # elements


class Rows(NamedTuple):
    """Some rows of x, y and perhaps weights. Subsets share the tables, and copy nothing."""

    tables: tuple[Array, ...]
    chosen: Array


def table(data: Any, name: str, dtype: DTypeLike | None) -> Array:
    """`data` as a finite, contiguous array, copied only if it is not one already."""
    with np.errstate(over="ignore"):
        if dtype is not None and hasattr(data, "iloc") and data.size:
            # In pieces, since pandas would first make a whole copy in a layout of its own.
            array = np.empty(data.shape, dtype)
            rows = max(1, _CONVERTED_AT_ONCE * len(data) // data.size)
            for start in range(0, len(data), rows):
                array[start : start + rows] = as_numbers(data.iloc[start : start + rows], name)
        else:
            array = as_numbers(data, name)
            array = np.ascontiguousarray(array, dtype or array.dtype.newbyteorder("="))
    require_finite(array, name)
    return array


def _holds_floats(x: Any) -> bool:
    sample = getattr(x, "iloc", x)[:1] if getattr(x, "shape", ()) else x
    return as_numbers(sample, "x").dtype.kind == "f"


def load_rows(x: Any, y: Any, weights: Any, dtype: Any, all_float: bool, prefix: str = "") -> Rows:
    """Integer `x` stays integer unless `all_float`: a user's own model may index with it."""
    dtype = dtype if all_float or _holds_floats(x) else None
    tables = [table(x, f"{prefix}x", dtype), table(y, f"{prefix}y", None)]
    if weights is not None:
        tables.append(table(weights, f"{prefix}sample_weight", np.float64))
        if tables[2].ndim != 1 or (tables[2] < 0).any():
            raise ValueError("sample_weight must have one number per row, and none negative.")
    if len(tables[0]) == 0:
        raise ValueError(f"{prefix}x has no rows. Pass at least one.")
    for name, other in zip(("y", "sample_weight"), tables[1:], strict=False):
        if len(other) != len(tables[0]):
            raise ValueError(
                f"{prefix}x has {len(tables[0])} rows and {prefix}{name} has {len(other)}. They "
                "must match, row for row."
            )
    return Rows(tuple(tables), np.arange(len(tables[0]), dtype=np.int64))


def _as_class_numbers(y: Array, classes: int) -> Array:
    numbers = y.reshape(len(y)) if y.size == len(y) else y.argmax(axis=-1)
    class_mask(np.unique(numbers), classes)
    return numbers.astype(np.int64)


def weights_of_classes(class_weight: Any, rows: Rows, classes: int) -> Array:
    """One weight per class. "balanced" makes every class that occurs count the same."""
    if not isinstance(class_weight, str):
        return np.asarray(class_weights(class_weight, classes))
    if class_weight != "balanced":
        raise ValueError(f'class_weight is "balanced", a dict or a list, not {class_weight!r}.')
    labels = _as_class_numbers(rows.tables[1], classes)[rows.chosen]
    weights = rows.tables[2][rows.chosen] if len(rows.tables) > 2 else None
    counts = np.bincount(labels, weights, classes)
    even_share = counts.sum() / max(np.count_nonzero(counts), 1)
    return np.where(counts > 0, even_share / np.where(counts > 0, counts, 1), 1)


def weighted(rows: Rows, per_class: Array | None, dtype: DTypeLike) -> Rows:
    """`rows` with their final weights, which average 1, so that a plain mean is the weighted one.

    Dividing by each batch's own total would let a batch of one row cancel its weight.
    """
    x, y, *given = rows.tables
    if not given and per_class is None:
        return rows
    weights = given[0] if given else np.ones(len(y))
    if per_class is not None:
        is_rows = y.ndim == 2 and y.shape[1] == len(per_class)
        weights = weights * (
            y @ per_class if is_rows else per_class[_as_class_numbers(y, len(per_class))]
        )
    mean = weights[rows.chosen].mean()
    if not mean > 0:
        raise ValueError("All the weights are zero. Give at least one row a positive weight.")
    return Rows((x, y, (weights / mean).astype(dtype)), rows.chosen)


class WeightedLoss:
    """`loss`, with a weight for each row as a third argument."""

    def __init__(self, loss: Loss) -> None:
        self.loss = loss
        self.reduction = getattr(
            inspect.signature(loss).parameters.get("reduction"), "default", None
        )

    def __call__(self, outputs: Value, targets: Value, weights: Value = None) -> Value:
        if weights is None:
            return self.loss(outputs, targets).mean()
        each = self.loss(outputs, targets, **({"reduction": "none"} if self.reduction else {}))
        if each.shape[:1] != weights.shape:
            raise ValueError(
                "To be weighted, a loss must give a value for each row. Return those rather than "
                'their mean, or take a `reduction` argument that can be "none".'
            )
        each = each * weights.reshape(weights.shape + (1,) * (each.ndim - 1))
        return each.sum() if self.reduction == "sum" else each.mean()


def split(rows: Rows, fraction: float, seed: int) -> tuple[Rows, Rows]:
    """Training and validation rows. Each class is split in the same proportion."""
    y, count = rows.tables[1], len(rows.chosen)
    if not 0 < fraction < 1 or count < 2:
        raise ValueError(
            f"validation_fraction must be between 0 and 1, and needs two rows or more; got "
            f"{fraction} and {count} rows."
        )
    held_out = min(max(round(fraction * count), 1), count - 1)
    rng = np.random.default_rng([seed, 1])
    order = rng.permutation(count)
    # One row from each equal stretch of the rows sorted by target is spread like the targets.
    targets = y.reshape(count, -1)
    keys = targets[:, 0] if targets.shape[1] == 1 else targets.argmax(axis=1)
    order = order[np.argsort(keys[order], kind="stable")]
    is_held = np.zeros(count, bool)
    edges = np.arange(held_out + 1) * count // held_out
    is_held[order[rng.integers(edges[:-1], edges[1:])]] = True
    return Rows(rows.tables, rows.chosen[~is_held]), Rows(rows.tables, rows.chosen[is_held])


def shuffled(chosen: Array, seed: int, first_epoch: int, epochs: int) -> Array:
    """The order of the rows in each of some epochs.

    An epoch's order depends only on the seed and the epoch's number, so a run can resume anywhere.
    Each row's position rides in the low bits of a random key, and sorting the keys shuffles them.
    """
    count = len(chosen)
    keys = np.random.PCG64(seed).advance(first_epoch * count).random_raw((epochs, count))
    bits = count.bit_length()
    keys <<= bits
    keys |= np.arange(count, dtype=np.uint64)
    keys.sort(axis=1)
    keys &= (1 << bits) - 1
    positions: Array = keys.view(np.int64)
    return positions if chosen[-1] == count - 1 else chosen[positions]
