"""The record that an op leaves behind for the backward pass."""

from __future__ import annotations

import linecache
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from tinygrad_mlp.engine.dispatch import Settings, Value
    from tinygrad_mlp.engine.op import Op

# The folder of this package.
LIBRARY = os.path.dirname(os.path.dirname(__file__)) + os.sep


@dataclass(slots=True, eq=False, repr=False)
class Node:
    """One application of an op.

    A Tensor points to its Node and a Node to its inputs, never the other way round. With no
    cycles, a graph is freed the moment its last Tensor goes.
    """

    op: Op
    inputs: Sequence[Any]  # as the op was given them: Tensors, arrays and numbers
    wanted: Sequence[int]  # the positions of the inputs that need a gradient
    values: Sequence[Value]  # what the inputs held at the time
    settings: Settings
    out: Value
    code: CodeType  # the user's function that called the op,
    offset: int  # and how far into it; turning that into a line can wait until someone asks

    @property
    def site(self) -> Site:
        return Site.at(self.code, self.offset)


class Site(NamedTuple):
    """A line of the user's program. It prints as "net.py, line 12"."""

    file: str
    line: int

    @classmethod
    def at(cls, code: CodeType, offset: int) -> Site:
        line = next((line for _, end, line in code.co_lines() if offset < end), None)
        return cls(code.co_filename, line or code.co_firstlineno)

    @classmethod
    def here(cls) -> Site:
        frame = user_frame()
        return cls.at(frame.f_code, frame.f_lasti)

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}, line {self.line}"


def user_frame() -> FrameType:
    """The innermost running function that is not part of this library."""
    frame = sys._getframe(2)
    while _is_ours(frame.f_code.co_filename) and (caller := frame.f_back):
        frame = caller
    return frame


@cache
def _is_ours(file: str) -> bool:
    return file.startswith(LIBRARY)
