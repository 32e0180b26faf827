"""A case, and the usual sets of them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

ANY, POSITIVE, SMALL = (-2.0, 2.0), (0.5, 2.5), (-0.9, 0.9)


@dataclass(frozen=True)
class Case:
    fn: Callable  # returns one array
    shapes: tuple[tuple[int, ...], ...]
    domain: tuple[float, float]
    oracle: Callable | None
    traceable: bool  # False if the result's shape, or a Python value, depends on the numbers
    id: str = ""

    def inputs(self, seed=0, dtype=np.float64):
        rng = np.random.default_rng(seed)
        return [np.array(rng.uniform(*self.domain, shape), dtype) for shape in self.shapes]

    def expected(self, *arrays):
        return np.asarray((self.oracle or self.fn)(*arrays))


def case(fn, *shapes, domain=ANY, oracle=None, traceable=True):
    return Case(fn, shapes, domain, oracle, traceable)


def unary(fn, **options):
    return [case(fn, shape, **options) for shape in [(2, 3), (), (0, 3)]]


def binary(fn, **options):
    return [
        case(fn, (2, 3), (2, 3), **options),
        case(fn, (2, 1, 3), (2, 1), **options),
        case(fn, (), (), **options),
        case(fn, (0, 3), (3,), **options),
        case(lambda x: fn(x, 1.25), (4,), **options),
        case(lambda x: fn(1.25, x), (4,), **options),
    ]


def on_masks(fn):
    return [
        case(lambda x, y: fn(x > 0, y > 0), *shapes)
        for shapes in [((4, 3), (3,)), ((), ()), ((0,), (1,))]
    ]


def reduction(fn, oracle=None, *, tuples=True, empty=True):
    """`tuples`: it takes several axes at once. `empty`: it has a value over no elements."""
    calls = [((2, 3), {}), ((), {}), ((0, 3), {"axis": 1}), ((3, 2), {"axis": 0})]
    calls += [((2, 3, 2), {"axis": -2, "keepdims": True}), ((2, 3), {"keepdims": True})]
    if tuples:
        calls += [((2, 3, 2), {"axis": (0, -1)}), ((3,), {"axis": ()})]
        calls += [((2, 3, 2), {"axis": (-1, -2), "keepdims": True})]
    if empty:
        calls += [((0, 3), {"axis": 0})]
    return [
        case(with_options(fn, options), shape, oracle=oracle and with_options(oracle, options))
        for shape, options in calls
    ]


def over_axes(fn, oracle):
    calls = [((2, 3), -1), ((2, 3), 0), ((2, 3, 2), (0, 2)), ((0, 3), -1), ((), None)]
    return [
        case(with_options(fn, {"axis": axis}), shape, oracle=with_options(oracle, {"axis": axis}))
        for shape, axis in calls
    ]


def each(fn, *signatures, **options):
    return [case(fn, *shapes, **options) for shapes in signatures]


def einsum(subscripts, *shapes):
    return case(lambda *operands: np.einsum(subscripts, *operands), *shapes)


def with_options(fn, options):
    return lambda x: fn(x, **options)


def joined(parts):
    """Several results as one array, in a way that shows where each begins."""
    return np.concatenate([(k + 1) * np.ravel(part) for k, part in enumerate(parts)])


def calls(fn, shape, *argument_lists, **options):
    """A case for each tuple of further arguments. A dict at its end holds keywords."""

    def bound(*args):
        *args, keywords = args if args and isinstance(args[-1], dict) else (*args, {})
        return lambda x: fn(x, *args, **keywords)

    return [case(bound(*args), shape, **options) for args in argument_lists]
