"""Which line of the user's program is running, for messages and explanations."""

from __future__ import annotations

import linecache
import os
import sys
import sysconfig
from functools import cache
from traceback import walk_tb
from types import CodeType, FrameType
from typing import NamedTuple, TypeAlias

LIBRARY = os.path.dirname(os.path.dirname(__file__)) + os.sep

# A function and how far into it. Turning that into a line can wait until someone asks.
# First the user's function; then the built-in layer or loss that is running, if one is.
Caller: TypeAlias = tuple[CodeType, int, CodeType | None, int]

_packages: dict[str, str] = {}  # the part of this library that each file is in, or ""


class Site(NamedTuple):
    """A line of the user's program. It prints as "net.py, line 12"."""

    file: str
    line: int

    @classmethod
    def at(cls, caller: tuple[CodeType, int] | Caller) -> Site:
        code, offset = caller[:2]
        line = next((line for _, end, line in code.co_lines() if offset < end), None)
        return cls(code.co_filename, line or code.co_firstlineno)

    @classmethod
    def here(cls) -> Site:
        return cls.at(users_call())

    @classmethod
    def of(cls, error: BaseException) -> Site:
        """The user's last line on the way to `error`."""
        lines = [cls(frame.f_code.co_filename, n) for frame, n in walk_tb(error.__traceback__)]
        return next((site for site in lines[::-1] if is_users_file(site.file)), lines[-1])

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}, line {self.line}"


def user_frame() -> FrameType:
    """The innermost running function that is not part of this library."""
    frame = sys._getframe(2)  # our caller's caller
    while is_library_file(frame.f_code.co_filename) and (caller := frame.f_back):
        frame = caller
    return frame


def users_call() -> Caller:
    """Where `user_frame` has got to. Every op asks, so this makes no call that it can spare."""
    frame, layer, offset = sys._getframe(2), None, 0
    while True:
        code = frame.f_code
        try:
            package = _packages[code.co_filename]
        except KeyError:
            package = _packages[code.co_filename] = _package_of(code.co_filename)
        if not package or not (caller := frame.f_back):
            return code, frame.f_lasti, layer, offset
        if layer is None and package == "nn" and code.co_name[0] != "_":
            layer, offset = code, frame.f_lasti
        frame = caller


def _package_of(file: str) -> str:
    return file.removeprefix(LIBRARY).split(os.sep)[0] if is_library_file(file) else ""


@cache
def is_library_file(file: str) -> bool:
    return file.startswith(LIBRARY)


@cache
def is_users_file(file: str) -> bool:
    """Whether code comes neither from this library, nor from Python's or any installed one."""
    installed = (sysconfig.get_path(kind) + os.sep for kind in ("stdlib", "purelib", "platlib"))
    return not file.startswith((LIBRARY, "<frozen ", *installed))
