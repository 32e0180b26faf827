"""Saved models: a safetensors file of the weights, with a description of the model in its header.

A file holds only numbers and JSON, so loading one runs no code. docs/saved-models.md gives the
format, which every later release must go on reading.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from typing import Any

from tinygrad_mlp.nn.module import Module, run_to_the_end
from tinygrad_mlp.optim import Optimizer
from tinygrad_mlp.storage import file, models, optimizers

__all__ = ["load", "load_metadata", "save"]


def save(
    model: Module,
    path: str | PathLike[str],
    optimizer: Optimizer | None = None,
    *,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Write `model` to `path`. With its `optimizer`, training can later resume exactly.

    `metadata` is a dict of your own, of anything that JSON holds; `load_metadata` reads it back.
    If the save is interrupted or the disk fills up, a file that was already there stays whole.

    >>> import tempfile
    >>> model = tg.MLP([4, 8, 3], activation="relu")
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     tg.save(model, f"{folder}/model.safetensors")
    ...     tg.load(f"{folder}/model.safetensors")
    MLP
      layers.0: Dense(4 -> 8, relu)
      layers.1: Dense(8 -> 3)
    67 parameters
    """
    _check_arguments(model, optimizer, "save(model, path, optimizer)")
    description, arrays = models.describe(model), models.arrays(model)
    if optimizer is not None:
        description["optimizer"] = optimizers.describe(optimizer, model)
        arrays |= optimizers.arrays(optimizer)
    if entries := file.checked_metadata(metadata):
        description["metadata"] = entries
    file.write(path, description, arrays)


def load(
    path: str | PathLike[str], into: Module | None = None, optimizer: Optimizer | None = None
) -> Module:
    """The model that `save` wrote to `path`, with its mode, frozen weights and dropout streams.

    A model of built-in layers is rebuilt from the file. One with a Module or an activation of
    your own needs `into`: a model built in the same way, which is filled in and returned.
    `optimizer`, an optimizer of `into`, gets the saved one's state, settings and learning rate.

    A file that is damaged or does not fit raises ValueError, and then nothing has been changed.
    """
    if into is not None:
        _check_arguments(into, optimizer, "load(path, into, optimizer)")
    elif optimizer is not None:
        raise ValueError(
            "An optimizer belongs to a model, so pass that too: "
            "tg.load(path, into=model, optimizer=optimizer)."
        )
    with _naming(path):
        description, arrays = file.read(path)
        weights, state = optimizers.separate(arrays)
        model = models.rebuild(description, weights) if into is None else into
        changes = [models.prepare(model, description, weights)]
        if optimizer is not None:
            changes.append(optimizers.prepare(optimizer, model, description, state))
    run_to_the_end(*changes)  # every check has passed, so none of these can fail
    return model


def load_metadata(path: str | PathLike[str]) -> dict[str, Any]:
    """The `metadata` that `save` was given. No model is built, so a custom one needs no code."""
    with _naming(path):
        return dict(file.field({"metadata": {}} | file.read(path)[0], "metadata", dict))


@contextmanager
def _naming(path: str | PathLike[str]) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"Cannot load {path}. {error}") from None


def _check_arguments(model: object, optimizer: object, call: str) -> None:
    if not isinstance(model, Module):
        remedy = " Save an estimator with pickle or joblib." if hasattr(model, "fit") else ""
        raise TypeError(f"{call} needs a tg.Module, not a {type(model).__name__}.{remedy}")
    if not isinstance(optimizer, Optimizer | None):
        raise TypeError(f"{call} needs a tg.Optimizer or None, not a {type(optimizer).__name__}.")
