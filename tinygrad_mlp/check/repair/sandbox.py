"""What edited code is kept from doing: printing, running away, and leaving the process.

This guards against accidents in a learner's own program. It is no defence against an attacker.
"""

import io
import logging
import mmap
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import cache
from types import CodeType, FrameType
from typing import Any, TypeVar

import numpy as np

from tinygrad_mlp.engine.sites import is_users_file

T = TypeVar("T")

_OUTWARD = ("os.", "shutil.", "socket.", "subprocess.", "sqlite3.", "ctypes.dl", "builtins.input")
_ONLY_LOOKING = ("os.listdir", "os.scandir", "os.walk")
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_MEMORY = 2**27  # bytes; NumPy's linear algebra may reserve this much for each core
_running = threading.local()


class Stopped(BaseException):
    """Ends a run that went too far. The user's `except Exception` does not catch it."""


class Sandbox:
    """Runs code within limits on lines and nested calls, and notes which user's functions ran."""

    def __init__(self) -> None:
        self.codes: dict[int, CodeType] = {}
        self.lines = self.deepest = 0  # in the latest run
        self.most_lines = self.most_depth = np.inf
        self.has_failed = False
        self.trespass = ""

    def limit_to_latest(self) -> None:
        """Later runs may be much longer than the latest, and call a few helpers more deeply."""
        self.most_lines, self.most_depth = 10 * self.lines + 1000, self.deepest + 5

    def attempt(self, function: Callable[[], T], patience: int = 1) -> T | None:
        """What `function` returns, or None if it fails, as most edited code does."""
        lines = depth = self.deepest = 0
        most_lines, most_depth = patience * self.most_lines, patience * self.most_depth
        self.has_failed = False

        def on_call(frame: FrameType, event: str, arg: Any) -> Any:
            nonlocal depth
            if not is_users_file((code := frame.f_code).co_filename):
                return None
            self.codes[id(code)] = code
            if (depth := depth + 1) > self.deepest:
                self.deepest = depth
                if depth > most_depth:
                    raise Stopped
            return on_line

        def on_line(frame: FrameType, event: str, arg: Any) -> Any:
            nonlocal lines, depth
            lines += 1
            depth -= event == "return"
            if lines > most_lines:
                raise Stopped
            return on_line

        _listen()
        debugger, self.codes = sys.gettrace(), {}
        try:
            _running.sandbox = self
            sys.settrace(on_call)
            return function()
        except (Exception, Stopped, SystemExit):
            self.has_failed = True
            return None
        finally:
            sys.settrace(debugger)
            _running.sandbox, self.lines = None, lines


@contextmanager
def limited_memory() -> Iterator[None]:
    """An edit that asks for a huge array gets a MemoryError. Only Linux has such a limit."""
    if sys.platform == "linux":
        import resource

        with open("/proc/self/statm", encoding="ascii") as pages:
            reserved, in_use = (int(n) * mmap.PAGESIZE for n in pages.read().split()[:2])
        most = reserved + in_use + _MEMORY * (4 + (os.cpu_count() or 1))
        soft, hard = resource.getrlimit(resource.RLIMIT_AS)
        try:
            resource.setrlimit(resource.RLIMIT_AS, (soft if 0 <= soft < most else most, hard))
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_AS, (soft, hard))
    else:
        yield


@cache
def _listen() -> None:
    """Python announces each step out of the process before it is taken. A hook stays for good."""

    def audit(event: str, args: tuple[Any, ...]) -> None:
        if sandbox := getattr(_running, "sandbox", None):
            is_outward = event.startswith(_OUTWARD) and event not in _ONLY_LOOKING
            if is_outward or (event == "open" and args[2] & _WRITING):
                sandbox.trespass = (
                    "opens a file for writing" if event == "open" else f"uses {event}"
                )
                raise Stopped

    sys.addaudithook(audit)


def open_channel(things: Iterable[Any]) -> str:
    """What among `things` already leads out of the process, where a write is not announced."""
    for thing in things:
        if isinstance(thing, io.StringIO | io.BytesIO):
            continue
        if isinstance(thing, io.IOBase) and not thing.closed and thing.writable():
            return "holds a file that is open for writing"
        if isinstance(thing, mmap.mmap) or (
            isinstance(thing, np.memmap) and thing.mode in ("r+", "w+")
        ):
            return "holds a memory map that it can write to"
        if type(thing).__module__ in ("socket", "ssl", "sqlite3", "subprocess", "_csv"):
            return f"holds a {type(thing).__name__}"
    return ""


class _Nowhere(io.TextIOBase):
    def write(self, text: str) -> int:
        return len(text)


@contextmanager
def silence() -> Iterator[None]:
    """Nothing is printed, logged or warned of."""
    level, nowhere = logging.root.manager.disable, _Nowhere()
    with redirect_stdout(nowhere), redirect_stderr(nowhere), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            logging.disable()
            yield
        finally:
            logging.disable(level)
