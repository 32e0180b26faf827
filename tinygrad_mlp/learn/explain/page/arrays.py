"""The numbers in the page: all of each array if there is room, and otherwise a window of it."""

import math
from base64 import b64encode
from bisect import bisect_right
from typing import Any

import numpy as np

from tinygrad_mlp.compiler.program import fingerprint
from tinygrad_mlp.engine.dispatch import Array
from tinygrad_mlp.learn.explain.summaries import number, rms

_LONGEST_SIDE = 100_000  # of a window; browsers cannot scroll much further


class Arrays:
    """Each different array once, referred to by number. The page shows it as rows and columns."""

    def __init__(self) -> None:
        self._arrays: list[Array] = []
        self._numbers: dict[Any, int] = {}
        self.entries: list[dict[str, Any]] = []  # what the scripts read

    def number_of(self, array: Array) -> int:
        key = fingerprint(array)
        if key not in self._numbers:
            self._numbers[key] = len(self._arrays)
            self._arrays.append(array)
            self.entries.append(_description(array))
        return self._numbers[key]

    def fill(self, room: int) -> bool:
        """Add the numbers, in at most `room` characters; the largest arrays give way first.

        Returns whether there was room for at least one number of each.
        """

        def characters(most: int) -> int:
            sizes = (min(a.size, most) * _stored(a).itemsize for a in self._arrays)
            return sum(4 * math.ceil(size / 3) for size in sizes)

        largest = max(array.size for array in self._arrays)
        if not (most := bisect_right(range(1, largest + 1), room, key=characters)):
            return False
        # The numbers that led to a NaN are most often at the same place in an array of its shape.
        flawed = {e["shape"]: e["flaws"][0]["first"] for e in self.entries[::-1] if e["flaws"]}
        for array, entry in zip(self._arrays, self.entries, strict=True):
            table = array.reshape(math.prod(array.shape[:-1]), math.prod(array.shape[-1:]))
            wanted = entry["flaws"][0]["first"] if entry["flaws"] else flawed.get(array.shape, 0)
            top, left, rows, columns = _window(table, most, wanted)
            kept = table[top : top + rows, left : left + columns].astype(_stored(array))
            entry["window"] = [top, left, rows, columns]
            entry["bytes"] = b64encode(kept.tobytes()).decode()
        return True


def _stored(array: Array) -> np.dtype[Any]:
    return np.dtype("<f4" if np.can_cast(array.dtype, np.float32) else "<f8")


def _description(array: Array) -> dict[str, Any]:
    """What holds for the whole array, however little of it is kept."""
    values = array.astype(float)
    flaws = [
        {"kind": kind, "count": int(found.sum()), "first": int(found.argmax())}
        for kind, found in (("NaN", np.isnan(values)), ("inf", np.isinf(values)))
        if found.any()
    ]
    finite = values[np.isfinite(values)]
    measures = {}
    if finite.size:
        mean = (finite / finite.size).sum()  # divided first, so that the sum cannot overflow
        measures = {"min": finite.min(), "max": finite.max(), "mean": mean, "rms": rms(finite)}
    return {
        "shape": array.shape,
        "kind": array.dtype.kind,
        "width": _stored(array).itemsize,
        "flaws": flaws,
        "statistics": {name: number(value) for name, value in measures.items()},
        "window": [array.size] * 4,  # no shorter than what `fill` will put here
        "bytes": "",
    }


def _window(table: Array, most: int, wanted: int) -> tuple[int, int, int, int]:
    """A block of at most `most` elements, as near the top left as holding `wanted` allows."""
    height, width = table.shape
    if table.size == 0:
        return 0, 0, height, width
    columns = min(width, _LONGEST_SIDE, max(math.isqrt(most), most // height))
    rows = min(height, _LONGEST_SIDE, most // columns)
    row, column = divmod(wanted, width)
    return _start(row, rows, height), _start(column, columns, width), rows, columns


def _start(wanted: int, kept: int, length: int) -> int:
    return 0 if wanted < kept else min(wanted - kept // 2, length - kept)
