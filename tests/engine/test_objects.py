"""The walk over Python objects."""

from collections import deque
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest

from tinygrad_mlp.engine.objects import parts, reachable


@dataclass(slots=True)
class Slotted:
    held: object


class Mixed(Slotted):
    __slots__ = ("__dict__", "__hidden", "empty")

    def hide(self, thing):
        self.__hidden = thing
        return self


HOLDERS = {
    "['a'][1]": lambda it: {"a": (0, it)},
    "[0][0]": lambda it: deque([{it}]),
    "[3]": lambda it: MappingProxyType({3: it}),
    "[1]": lambda it: np.array([None, it]),
    ".a.held": lambda it: SimpleNamespace(a=Mixed(it)),
    "._Mixed__hidden": lambda it: Mixed(0).hide(it),
    ".keywords['end']": lambda it: partial(print, end=it),
    ".__self__.held": lambda it: Mixed(it).hide,
    ".it": lambda it: lambda: it,
    ".__defaults__[0]": lambda it: lambda kept=it: kept,
}


@pytest.mark.parametrize("spelling", HOLDERS)
def test_a_thing_is_found_with_its_path(spelling):
    it = object()
    paths = [str(path) for path, thing in reachable(HOLDERS[spelling](it)) if thing is it]
    assert paths == [spelling]


def test_looking_runs_none_of_the_objects_code():
    class Touchy:
        __slots__ = ("empty",)
        costly = property(lambda self: pytest.fail("ran a property"))

        def __getattr__(self, name):
            pytest.fail("ran __getattr__")

    assert parts(Touchy()) == parts(Touchy) == parts(np) == []


def test_the_order_is_depth_first_or_nearest_first_and_cycles_end():
    root = [["deep", "both"], "both"]
    root.append(root)
    assert [str(path) for path, _ in reachable(root)] == ["", "[0]", "[0][0]", "[0][1]"]
    nearest = reachable(root, nearest_first=True)
    assert [str(path) for path, _ in nearest] == ["", "[0]", "[1]", "[0][0]"]


def test_depth_is_not_limited_by_recursion():
    chain = None
    for _ in range(20_000):
        chain = [chain]
    assert max(path.depth for path, _ in reachable(chain)) == 20_000
