"""The file itself: written all or nothing, and read without trusting it."""

import hashlib
import json
import os
import shutil
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from types import UnionType
from typing import Any, TypeAlias

import numpy as np

from tinygrad_mlp.engine.dispatch import Array

Record: TypeAlias = dict[str, Any]  # a JSON object
Arrays: TypeAlias = dict[str, Array]

VERSION = 1
METADATA_KEY = "tinygrad_mlp"


def write(path: str | PathLike[str], description: Record, arrays: Arrays) -> None:
    """Put `arrays`, with `description` in the header, in place of whatever `path` held."""
    from safetensors.numpy import save

    # safetensors copies memory as it lies, which would scramble a transposed array.
    row_by_row = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    description = {"version": VERSION, **description}
    description["checksum"] = _checksum(description, row_by_row)
    # The user's metadata is repeated in the header's own table, where other tools look for it.
    header = as_texts({**description.get("metadata", {}), METADATA_KEY: description})
    replace_file(path, save(row_by_row, header))


def replace_file(path: str | PathLike[str], content: bytes) -> None:
    """Put `content` in place of whatever `path` held, all or nothing."""
    target = Path(path).resolve()  # write through a link, rather than over it
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save {path}: create the folder {target.parent} first.")
    if target.exists() and not target.is_file():
        raise OSError(f"Cannot save {path}: it is not a regular file. Give a file's name.")
    # Renaming within a folder is atomic, so the target is always one whole file or the other.
    draft = target.with_name(f".tinygrad_mlp-{os.urandom(8).hex()}.tmp")
    try:
        with draft.open("xb") as stream:
            if target.exists():
                shutil.copymode(target, draft)
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())  # or a power cut could keep the name and lose the content
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def read(path: str | PathLike[str]) -> tuple[Record, Arrays]:
    """The description and the arrays, which take no more memory than the file has bytes."""
    from safetensors import SafetensorError, safe_open

    Path(path).open("rb").close()  # Python's errors for a missing or forbidden file are clearer
    try:
        with safe_open(path, "numpy") as stored:  # checks every shape against the file's length
            description = _description(stored.metadata() or {})
            arrays = {name: stored.get_tensor(name) for name in sorted(stored.keys())}
    except (SafetensorError, TypeError, AttributeError) as error:  # the last two: not NumPy dtypes
        raise ValueError(
            f"It is cut short, damaged, or not a safetensors file ({error}). "
            "Copy it again, or pass a file that tg.save wrote."
        ) from None
    if any(array.dtype.kind not in "biuf" for array in arrays.values()):
        raise damaged("a tensor has a dtype that no Tensor has")  # JAX and ONNX add some to NumPy
    if "checksum" in description and description["checksum"] != _checksum(description, arrays):
        raise damaged("its contents do not match its checksum")
    return description, arrays


def checked_metadata(metadata: Mapping[str, Any] | None) -> Record:
    """The user's metadata as JSON gives it back."""
    entries = {} if metadata is None else metadata
    if not isinstance(entries, Mapping) or not all(isinstance(key, str) for key in entries):
        raise TypeError('metadata must be a dict whose keys are text, such as {"author": "Ada"}.')
    if METADATA_KEY in entries:
        raise ValueError(f"The metadata key {METADATA_KEY!r} is the library's. Choose another.")
    try:
        return json.loads(_json(dict(entries), allow_nan=False))  # type: ignore[no-any-return]
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"metadata may hold text, finite numbers, None, and lists and dicts of those: {error}."
        ) from None


def as_texts(entries: Record) -> dict[str, str]:
    """For a table that holds only text. Any other value is written as JSON."""
    return {key: x if isinstance(x, str) else _json(x) for key, x in entries.items()}


def _json(value: Any, allow_nan: bool = True) -> str:
    def plain(thing: Any) -> Any:
        if not hasattr(thing, "tolist"):  # as NumPy's and pandas' objects have
            raise TypeError(f"a {type(thing).__name__} is none of them")
        return thing.tolist()

    return json.dumps(value, default=plain, allow_nan=allow_nan)


def _checksum(description: Record, arrays: Arrays) -> str:
    names = sorted(arrays)
    layout = [[name, arrays[name].dtype.name, arrays[name].shape] for name in names]
    rest = {key: value for key, value in description.items() if key != "checksum"}
    digest = hashlib.sha256(_json([rest, layout]).encode())
    for name in names:
        digest.update(arrays[name].astype(arrays[name].dtype.newbyteorder("<"), copy=False).data)
    return digest.hexdigest()


def _description(metadata: Mapping[str, str]) -> Record:
    if METADATA_KEY not in metadata:
        raise ValueError(
            "It is a safetensors file, but tg.save did not write it. Read its arrays with "
            "safetensors.numpy.load_file, and pass them to model.load_state_dict."
        )
    try:
        description: Record = json.loads(metadata[METADATA_KEY])
    except (ValueError, RecursionError):
        raise damaged("its description is not JSON") from None
    version = field(description, "version", int)
    if version > VERSION:
        raise ValueError(
            f"It has format version {version}, and this release reads up to {VERSION}. "
            "Upgrade tinygrad_mlp."
        )
    return description


def field(record: object, key: str, kind: type | UnionType) -> Any:
    """`record[key]`, which must be there and be a `kind`."""
    if not isinstance(record, dict) or key not in record:
        raise damaged(f"{key!r} is missing from its description")
    if not isinstance(record[key], kind):
        raise damaged(f"{key!r} cannot be {record[key]!r:.80}")
    return record[key]


def damaged(detail: str) -> ValueError:
    """The error for a file that contradicts the format, or itself."""
    return ValueError(f"The file is damaged: {detail.rstrip('.')}. Use another copy of it.")


def require_same_layout(saved: Mapping[str, Any], own: Mapping[str, Any], owner: str) -> None:
    """Raise at the first name whose array is absent, or of another shape or dtype, on one side."""

    def layout(array: Any) -> str:
        return "absent" if array is None else f"{array.dtype} of shape {array.shape}"

    for name in {**own, **saved}:
        there, here = layout(saved.get(name)), layout(own.get(name))
        if there != here:
            raise mismatch(repr(name), there, here, owner)


def mismatch(subject: str, saved: object, own: object, owner: str) -> ValueError:
    """The error for a sound file that was saved from a different model or optimizer."""
    return ValueError(
        f"It does not fit this {owner}: {subject} is {saved} in the file, but {own} in the "
        f"{owner}. Build the {owner} as it was when it was saved."
    )
