"""A model as JSON, and back.

The description is a flat table of modules by dotted name, with "" for the model itself. A module
refers to its tensors and inner modules by name, so a part that is used twice is stored once.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tinygrad_mlp.engine.core import Tensor
from tinygrad_mlp.nn.config import LAYERS
from tinygrad_mlp.nn.layers import function_name
from tinygrad_mlp.nn.module import Module
from tinygrad_mlp.nn.schema import TARGET_KINDS, Schema, plain_name
from tinygrad_mlp.nn.search import search
from tinygrad_mlp.nn.state import changed_arrays
from tinygrad_mlp.ops.activations import ACTIVATIONS
from tinygrad_mlp.ops.softmax import log_softmax, softmax
from tinygrad_mlp.storage.file import Arrays, Record, damaged, field, mismatch, require_same_layout

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **ACTIVATIONS,
    "exp": np.exp,
    "softmax": softmax,
    "log_softmax": log_softmax,
}
_FUNCTION_NAMES = {id(function): name for name, function in _FUNCTIONS.items()}
_FUNCTION_NAMES[id(np.tanh)] = "tanh"


def arrays(model: Module) -> Arrays:
    """The values of the model's tensors, and of the plain arrays that have changed, by name."""
    values = {name: tensor.numpy() for name, tensor in model.named_tensors().items()}
    for name, module in model.named_modules().items():
        values |= {_array_name(name, key): x.copy() for key, x in changed_arrays(module).items()}
    return values


def _array_name(module: str, attribute: str) -> str:
    return f"array/{module}.{attribute}" if module else f"array/{attribute}"


def describe(model: Module) -> Record:
    """All that there is to know about the model, except for the values of its tensors."""
    records = _architectures(model)
    for name, module in model.named_modules().items():
        records[name] |= {flag: bool(getattr(module, flag)) for flag in module.saved_flags}
        if module.data_schema != Schema():
            records[name]["data"] = module.data_schema.record()
    floats = [name for name, tensor in model.named_tensors().items() if tensor.dtype.kind == "f"]
    trained = {name for name, weight in model.named_parameters().items() if weight.requires_grad}
    return {"modules": records, "frozen": [name for name in floats if name not in trained]}


def _architectures(model: Module) -> dict[str, Record]:
    modules = model.named_modules()
    names = {id(part): name for name, part in [*modules.items(), *model.named_tensors().items()]}

    def encoded(setting: Any) -> Any:
        if isinstance(setting, list | tuple):
            return [encoded(item) for item in setting]
        if isinstance(setting, Module):
            return {"module": names[id(setting)]}
        if callable(setting):
            return _FUNCTION_NAMES.get(id(setting)) or {"custom": function_name(setting)}
        return names[id(setting)] if isinstance(setting, Tensor) else setting

    def architecture(module: Any) -> Record:
        kind = type(module).__name__
        # A subclass, or a patched instance, may compute anything: only its owner can rebuild it.
        if LAYERS.get(kind) is type(module) and "forward" not in vars(module):
            config = module.config()
            held = (part for part in config.values() if isinstance(part, Tensor | np.ndarray))
            if all(id(part) in names for part in held):
                return {"type": kind} | {key: encoded(part) for key, part in config.items()}
        return {"type": "custom", "class": kind}

    return {name: architecture(module) for name, module in modules.items()}


def rebuild(description: Record, saved: Arrays) -> Module:
    """A model of the described architecture, for `prepare` to fill in."""
    tensors = {name: Tensor(array) for name, array in saved.items()}
    try:
        model = _Reader(field(description, "modules", dict), tensors, {}, {}).module("")
    except RecursionError:
        raise damaged("a module contains itself") from None
    if extra := sorted(saved.keys() - model.named_tensors().keys()):
        raise _needs_instance(f"tensors that belong to no built-in layer, such as {extra[0]!r}")
    return model


@dataclass
class _Reader:
    """The `SavedConfig` of one module, `record`. All readers of a file share the other fields."""

    records: Record
    tensors: dict[str, Tensor]
    built: dict[str, Any]
    record: Record

    def module(self, name: str) -> Module:
        if name not in self.built:
            record = field(self.records, name, dict)
            kind = field(record, "type", str)
            if kind == "custom":
                raise _needs_instance(f"a custom module, {field(record, 'class', str)}")
            if kind not in LAYERS:
                raise _unknown(f"layer {kind!r}")
            self.built[name] = LAYERS[kind].from_config(replace(self, record=record))
        return self.built[name]  # type: ignore[no-any-return]

    def number(self, key: str) -> float:
        return field(self.record, key, float | int)  # type: ignore[no-any-return]

    def sizes(self, count: int) -> list[int]:
        sizes: list[int] = field(self.record, "sizes", list)
        if len(sizes) != count or 0 in sizes:
            raise damaged(f"a {self.record['type']} cannot have the sizes {sizes}")
        return sizes

    def has(self, key: str) -> bool:
        return field(self.record, key, object) is not None

    def function(self, key: str) -> Callable[..., Any]:
        return self._step(field(self.record, key, str | dict))

    def functions(self, key: str) -> list[Callable[..., Any]]:
        return [self._step(step) for step in field(self.record, key, list)]

    def tensor(
        self, key: str, shape: Sequence[int], dtype: str | None = None, cls: type[Tensor] = Tensor
    ) -> Any:
        name, dtypes = field(self.record, key, str), [dtype] if dtype else ["float32", "float64"]
        if name not in self.tensors:
            raise damaged(f"it lacks the tensor {name!r}")
        tensor = self.tensors[name]
        if tensor.shape != tuple(shape) or tensor.dtype.name not in dtypes:
            raise damaged(
                f"{name!r} should be {' or '.join(dtypes)} of shape {tuple(shape)}, "
                f"but is {tensor.dtype} of shape {tensor.shape}"
            )
        if not isinstance(tensor, cls):
            self.tensors[name] = cls(tensor)
        return self.tensors[name]

    def _step(self, reference: object) -> Callable[..., Any]:
        match reference:
            case str(name) if name in _FUNCTIONS:
                return _FUNCTIONS[name]
            case {"module": str(name)}:
                return self.module(name)
            case {"custom": name}:
                raise _needs_instance(f"a custom function, {name}")
        raise _unknown(f"function {reference!r:.80}")


def _needs_instance(part: str) -> ValueError:
    return ValueError(
        f"The model has {part}, and a file holds no code. "
        "Build the model as it was when it was saved, and call tg.load(path, into=model)."
    )


def _unknown(part: str) -> ValueError:
    return ValueError(f"This release does not know the {part}. Upgrade tinygrad_mlp.")


def prepare(model: Module, description: Record, saved: Arrays) -> Callable[[], None]:
    """Check that the file fits `model`, and return the function that fills the model in."""
    attributes: list[tuple[Any, str, Any]] = []
    saved = dict(saved)
    for name, module in model.named_modules().items():
        for key in module.state_notes.arrays_as_built if module.state_notes else ():
            if (array := saved.pop(_array_name(name, key), None)) is not None:
                attributes.append((module, key, array.copy()))
    unsaved = [] if "checksum" in description else _once_overlooked(model, saved)
    tensors = {name: t for name, t in model.named_tensors().items() if name not in unsaved}
    weights = {name: w for name, w in model.named_parameters().items() if name in tensors}
    require_same_layout(saved, tensors, "model")
    if unsaved:
        warnings.warn(
            f"The release that wrote this file did not save {unsaved}, which are held in a closure "
            "or another object. They keep the values that this model gave them.",
            stacklevel=3,
        )
    frozen = field(description, "frozen", list)
    records, architectures = field(description, "modules", dict), _architectures(model)
    attributes += [(w, "requires_grad", name not in frozen) for name, w in weights.items()]
    for name, module in model.named_modules().items():
        # A module without tensors may have been added to a custom model since it was saved.
        if name in records or module is model:
            record = field(records, name, dict)
            _require_same_architecture(name, record, architectures[name])
            attributes += [(module, flag, field(record, flag, bool)) for flag in module.saved_flags]
            if (schema := _schema(record)) != module.data_schema:
                attributes.append((module, "data_schema", schema))

    def fill_in() -> None:
        for name, tensor in tensors.items():
            tensor.data = saved[name]
        for owner, attribute, value in attributes:
            setattr(owner, attribute, value)

    return fill_in


def _once_overlooked(model: Module, saved: Arrays) -> list[str]:
    """Files from before the checksum have only what attributes and plain containers held."""
    seen = {id(part) for _, part in search(model, into_objects=False)}
    return [n for n, t in model.named_tensors().items() if id(t) not in seen and n not in saved]


def _schema(record: Record) -> Schema:
    if "data" not in record:
        return Schema()
    data = field(record, "data", dict)
    x, y = (field(data, key, list | None) for key in ("x_columns", "y_columns"))
    if (targets := field(data, "targets", str)) not in TARGET_KINDS:
        raise _unknown(f"kind of targets {targets!r:.80}")
    x, y = (plain_name(names) if names else None for names in (x, y))
    more_x, more_y = (
        tuple(plain_name(names) if isinstance(names, list) else None for names in further)
        for key in ("more_x_columns", "more_y_columns")
        for further in [field(data, key, list) if key in data else []]
    )
    return Schema(x, y, targets, field(data, "estimates_targets", bool), more_x, more_y)


def _require_same_architecture(name: str, saved: Record, own: Record) -> None:
    """Equal shapes are not enough: with another activation, the outputs are silently wrong."""
    if "custom" in (field(saved, "type", str), own["type"]):
        return
    for key, here in own.items():
        if _essence(there := field(saved, key, object)) != _essence(here):
            raise mismatch(f"the {key!r} of {name or 'the model'}", there, here, "model")


def _essence(setting: Any) -> Any:
    """A setting without what cannot change the outputs."""
    match setting:
        case "MLP":
            return "Sequential"
        case {"custom": _}:
            return "custom"  # its owner is free to rename a function
        case list():
            return [_essence(item) for item in setting]
    return setting
