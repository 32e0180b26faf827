"""Compiled code, kept in the user's own cache folder from one process to the next.

What is read here gets run, so a file counts only if nobody else could have written it, and if it
begins with a digest of its key and its contents. Any other file is as good as none, and a cache
that cannot be written to only costs time.
"""

import os
import re
import stat
import sys
import tempfile
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path

import llvmlite
import numpy as np
import platformdirs

SETTING = "TINYGRAD_MLP_CACHE"  # "off", or another folder
MOST_BYTES = 64 << 20
_LEAST_COUNTED = 64 << 10  # bytes for each file, which bounds their number too
_OURS = re.compile(r"[0-9a-f]{64}\.(code|\w+\.part)")
_DIGEST_BYTES = 32


def key(*parts: object) -> str:
    """A name for what this version of the library makes of `parts`, given by their reprs."""
    return sha256(repr((_version(), parts)).encode()).hexdigest()


def read(key: str) -> bytes | None:
    with suppress(OSError):
        if (folder := _folder()) and _is_private(folder.stat()):
            with open(path := folder / f"{key}.code", "rb") as file:
                data = file.read(MOST_BYTES) if _is_private(os.fstat(file.fileno())) else b""
            if data[:_DIGEST_BYTES] == _digest(key, contents := data[_DIGEST_BYTES:]):
                with suppress(OSError):
                    os.utime(path)  # the longest unused go first
                return contents
    return None


def write(files: dict[str, bytes]) -> None:
    """Each file appears whole or not at all, whatever other processes are doing."""
    with suppress(OSError):
        if (folder := _folder()) is None:
            return
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if not _is_private(folder.stat()):
            return
        for key, contents in files.items():
            handle, draft = tempfile.mkstemp(".part", f"{key}.", folder)
            with open(handle, "wb") as file:
                file.write(_digest(key, contents) + contents)
            os.replace(draft, folder / f"{key}.code")
        _trim(folder)


def lacks(key: str) -> bool:
    return _folder() is not None and read(key) is None


def _folder() -> Path | None:
    setting = os.environ.get(SETTING, "")
    has_source = __file__.endswith(".py") and os.path.isfile(__file__)  # to tell versions apart by
    if setting.lower() in ("off", "0", "false", "no") or not has_source:
        return None
    return Path(os.path.expanduser(setting) or platformdirs.user_cache_dir("tinygrad_mlp", False))


def _is_private(status: os.stat_result) -> bool:
    if sys.platform == "win32":  # which has no such bits, and shuts others out of a user's folders
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _digest(key: str, contents: bytes) -> bytes:
    return sha256(key.encode() + contents).digest()


def _trim(folder: Path) -> None:
    files = []
    for entry in os.scandir(folder):
        with suppress(FileNotFoundError):  # another process is trimming too
            if _OURS.fullmatch(entry.name):
                files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    total = 0
    for _, size, path in sorted(files, reverse=True):
        total += max(size, _LEAST_COUNTED)
        if total > MOST_BYTES:
            Path(path).unlink(missing_ok=True)


@cache
def _version() -> tuple[str, ...]:
    """All that compiled code depends on, besides the program and the processor."""
    package, source = Path(__file__).parents[2], sha256()
    for folder in ("engine", "ops", "compiler"):
        for path in sorted((package / folder).rglob("*.py")):
            source.update(path.read_bytes())
    libraries = (llvmlite.__version__, np.__version__, repr(llvmlite.binding.llvm_version_info))
    return source.hexdigest(), sys.platform, *libraries
