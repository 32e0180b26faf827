"""Einstein summation, composed from diagonals, sums and matrix products. It needs no rule."""

import math
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.engine.dispatch import NotRecordableError, Value, as_value, implements
from tinygrad_mlp.ops.views import as_view, scalar_if_0d


class _Term(NamedTuple):
    """An operand, with a label for each axis."""

    array: Value
    labels: list[str]

    def arranged(self, *groups: list[str]) -> Value:
        """The array with one axis for each group of labels."""
        sizes = dict(zip(self.labels, self.array.shape, strict=True))
        order = [self.labels.index(label) for group in groups for label in group]
        shape = [math.prod(sizes[label] for label in group) for group in groups]
        return self.array.transpose(order).reshape(shape)

    def summed_to(self, needed: set[str]) -> "_Term":
        axes = tuple(k for k, label in enumerate(self.labels) if label not in needed)
        kept = [label for label in self.labels if label in needed]
        return _Term(self.array.sum(axes).astype(self.array.dtype), kept) if axes else self


@implements(np.einsum)
def _einsum(subscripts: str, *operands: Value, optimize: Any = False) -> Value:
    if not isinstance(subscripts, str):
        raise NotRecordableError(
            "numpy.einsum with lists of axes is not supported on Tensors. Pass the subscripts as "
            "a string, or use tg.define_op."
        )
    terms, output = _parse(subscripts, [as_value(operand) for operand in operands])
    sizes = _sizes(terms)
    dtype = np.result_type(*(term.array.dtype for term in terms))
    terms = [_Term(array.astype(dtype), labels) for array, labels in terms]
    result, *rest = [_stretched(_without_repeats(term), sizes) for term in terms]
    while rest:
        # The operand that shares the most axes keeps the intermediate result small.
        shared = [len(set(term.labels) & set(result.labels)) for term in rest]
        term = rest.pop(shared.index(max(shared)))
        needed = {*output, *(label for later in rest for label in later.labels)}
        result = _contract(result, term, needed, sizes)
    out = result.summed_to(set(output)).arranged(*([label] for label in output))
    if len(operands) == 1 and output and set(output) == sizes.keys():  # it only rearranges
        return as_view(out, operands[0], lambda array: np.einsum(subscripts, array))
    return scalar_if_0d(out)


def _parse(subscripts: str, arrays: list[Value]) -> tuple[list[_Term], list[str]]:
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    specs = inputs.split(",")
    if len(specs) != len(arrays):
        raise ValueError(f"einsum {subscripts!r} names {len(specs)} operands; got {len(arrays)}.")
    terms = [_Term(a, _labels(spec, a.ndim)) for spec, a in zip(specs, arrays, strict=True)]
    counts = Counter(label for term in terms for label in term.labels)
    unnamed = sum(not label.isalpha() for label in counts)
    if not arrow:
        output = "..." + "".join(sorted(k for k, n in counts.items() if n == 1 and k.isalpha()))
    labels = _labels(output, len(output.replace("...", "")) + unnamed)
    if len(set(labels)) != len(labels) or not set(labels) <= counts.keys():
        raise ValueError(f"The output of einsum {subscripts!r} must name input axes, once each.")
    return terms, labels


def _labels(spec: str, ndim: int) -> list[str]:
    """One label per axis. Those under `...` are numbered from the right, as they broadcast."""
    before, dots, after = spec.partition("...")
    unnamed = ndim - len(before + after)
    if unnamed < 0 or (unnamed and not dots) or not all(map(str.isalpha, before + after)):
        raise ValueError(f"The einsum subscripts {spec!r} do not describe an array of {ndim} axes.")
    return [*before, *map(str, range(-unnamed, 0)), *after]


def _sizes(terms: list[_Term]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for array, labels in terms:
        for label, n in zip(labels, array.shape, strict=True):
            known = sizes.setdefault(label, n)
            if known == 1:
                sizes[label] = n
            elif n not in (1, known):
                raise ValueError(f"The einsum axis {label!r} has lengths {known} and {n}.")
    return sizes


def _without_repeats(term: _Term) -> _Term:
    array, labels = term
    while repeated := [label for label in labels if labels.count(label) > 1]:
        first = labels.index(repeated[0])
        second = labels.index(repeated[0], first + 1)
        if array.shape[first] != array.shape[second]:
            raise ValueError(f"The repeated einsum axis {repeated[0]!r} has two lengths.")
        array = np.diagonal(array, 0, first, second)
        labels = [*(name for k, name in enumerate(labels) if k not in (first, second)), repeated[0]]
    return _Term(array, labels)


def _stretched(term: _Term, sizes: dict[str, int]) -> _Term:
    shape = tuple(sizes[label] for label in term.labels)
    return term if term.array.shape == shape else _Term(np.broadcast_to(term[0], shape), term[1])


def _contract(a: _Term, b: _Term, needed: set[str], sizes: dict[str, int]) -> _Term:
    a, b = a.summed_to(needed | set(b.labels)), b.summed_to(needed | set(a.labels))
    batch = [label for label in a.labels if label in b.labels and label in needed]
    summed = [label for label in a.labels if label in b.labels and label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    lead = [batch] if batch else []
    product = a.arranged(*lead, rows, summed) @ b.arranged(*lead, summed, columns)
    labels = batch + rows + columns
    return _Term(product.reshape([sizes[label] for label in labels]), labels)
