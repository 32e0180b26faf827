"""A model as JSON, and back.

The description is a flat table of modules by dotted name, with "" for the model itself. A module
refers to its tensors and inner modules by name, so a part that is used twice is stored once.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_mlp.engine.tensor import Tensor
from tinygrad_mlp.nn.layers import MLP, Dense, Dropout, LayerNorm, Sequential, _name
from tinygrad_mlp.nn.module import Module
from tinygrad_mlp.ops.activations import ACTIVATIONS
from tinygrad_mlp.ops.softmax import log_softmax, softmax
from tinygrad_mlp.storage.file import Arrays, Record, damaged, field, mismatch, require_same_layout

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **ACTIVATIONS,
    "softmax": softmax,
    "log_softmax": log_softmax,
}
_FUNCTION_NAMES = {id(function): name for name, function in _FUNCTIONS.items()}
_FUNCTION_NAMES[id(np.tanh)] = "tanh"


def arrays(model: Module) -> Arrays:
    """The values of the model's tensors, by name."""
    return {name: tensor.numpy() for name, tensor in model.named_tensors().items()}


def describe(model: Module) -> Record:
    """All that there is to know about the model, except for the values of its tensors."""
    modules = _named_modules(model)
    names = {id(part): name for name, part in {**modules, **model.named_tensors()}.items()}
    return {
        "modules": {
            name: _architecture(module, names) | _flags(module) for name, module in modules.items()
        },
        "frozen": [name for name, w in model.named_parameters().items() if not w.requires_grad],
    }


def _named_modules(model: Module) -> dict[str, Module]:
    return {"": model} | {name: part for name, part in model._parts() if isinstance(part, Module)}


def _flags(module: Module) -> dict[str, bool]:
    """What changes as a module is used, and so is restored rather than compared."""
    flags = ["training", "seeded"] if isinstance(module, Dropout) else ["training"]
    return {flag: bool(getattr(module, flag)) for flag in flags}


def _is_built_in(module: Module) -> bool:
    """A subclass, or a patched instance, may compute anything: only its owner can rebuild it."""
    if "forward" in vars(module):
        return False
    if type(module) is Dense or type(module) is LayerNorm:
        own = module.named_tensors().values()
        return all(w is None or any(w is t for t in own) for w in (module.weight, module.bias))
    return type(module) in (Dropout, Sequential, MLP)


def _architecture(module: Module, names: dict[int, str]) -> Record:
    def step(function: Any) -> str | Record:
        if isinstance(function, Module):
            return {"module": names[id(function)]}
        return _FUNCTION_NAMES.get(id(function)) or {"custom": _name(function)}

    def weights(layer: Dense | LayerNorm) -> Record:
        bias = None if layer.bias is None else names[id(layer.bias)]
        return {"sizes": list(layer.weight.shape), "weight": names[id(layer.weight)], "bias": bias}

    if not _is_built_in(module):
        return {"type": "custom", "class": type(module).__name__}
    match module:
        case Dense():
            activation = None if module.activation is None else step(module.activation)
            settings = {**weights(module), "activation": activation}
        case LayerNorm():
            settings = {**weights(module), "eps": module.eps}
        case Dropout():
            settings = {"p": module.p, "counter": names[id(module.counter)]}
        case Sequential():
            settings = {"layers": [step(layer) for layer in module.layers]}
    return {"type": type(module).__name__, **settings}


def rebuild(description: Record, saved: Arrays) -> Module:
    """A model of the described architecture, for `prepare` to fill in."""
    records = field(description, "modules", dict)
    try:
        model = _Builder(records, saved).module("")
    except RecursionError:
        raise damaged("a module contains itself") from None
    if extra := sorted(saved.keys() - model.named_tensors().keys()):
        raise _needs_instance(f"tensors that belong to no built-in layer, such as {extra[0]!r}")
    return model


class _Builder:
    """Makes each module once, around the file's own arrays: no size is ever taken on trust."""

    def __init__(self, records: Record, saved: Arrays) -> None:
        self.records = records
        self.tensors = {name: Tensor(array) for name, array in saved.items()}
        self.modules: dict[str, Module] = {}

    def module(self, name: str) -> Module:
        if name not in self.modules:
            self.modules[name] = self.build(field(self.records, name, dict))
        return self.modules[name]

    def build(self, record: Record) -> Module:
        match field(record, "type", str):
            case "Dense":
                activation = field(record, "activation", str | dict | None)
                dense = Dense(1, 1, None if activation is None else self.step(activation))
                return self.with_weights(dense, record)
            case "LayerNorm":
                return self.with_weights(LayerNorm(1, field(record, "eps", float | int)), record)
            case "Dropout":
                dropout = Dropout(field(record, "p", float | int))
                dropout.counter = self.tensor(record, "counter", [1], ["uint32"])
                return dropout
            case "Sequential" | "MLP" as kind:
                stack = Sequential() if kind == "Sequential" else MLP([1, 1])
                stack.layers = [self.step(layer) for layer in field(record, "layers", list)]
                return stack
            case "custom":
                raise _needs_instance(f"a custom module, {field(record, 'class', str)}")
            case kind:
                raise _unknown(f"layer {kind!r}")

    def step(self, reference: object) -> Callable[..., Any]:
        match reference:
            case str(name) if name in _FUNCTIONS:
                return _FUNCTIONS[name]
            case {"module": str(name)}:
                return self.module(name)
            case {"custom": name}:
                raise _needs_instance(f"a custom function, {name}")
        raise _unknown(f"function {reference!r:.80}")

    def with_weights(self, layer: Dense | LayerNorm, record: Record) -> Module:
        sizes, floats = field(record, "sizes", list), ["float32", "float64"]
        if len(sizes) != layer.weight.ndim or 0 in sizes:
            raise damaged(f"a {type(layer).__name__} cannot have the sizes {sizes}")
        layer.weight = self.tensor(record, "weight", sizes, floats)
        if isinstance(layer, Dense) and field(record, "bias", str | None) is None:
            layer.bias = None
        else:
            layer.bias = self.tensor(record, "bias", sizes[-1:], floats)
        return layer

    def tensor(self, record: Record, role: str, shape: list[int], dtypes: list[str]) -> Tensor:
        name = field(record, role, str)
        if name not in self.tensors:
            raise damaged(f"it lacks the tensor {name!r}")
        tensor = self.tensors[name]
        if list(tensor.shape) != shape or tensor.dtype.name not in dtypes:
            raise damaged(
                f"{name!r} should be {' or '.join(dtypes)} of shape {tuple(shape)}, "
                f"but is {tensor.dtype} of shape {tensor.shape}"
            )
        return tensor


def _needs_instance(part: str) -> ValueError:
    return ValueError(
        f"The model has {part}, and a file holds no code. "
        "Build the model as it was when it was saved, and call tg.load(path, into=model)."
    )


def _unknown(part: str) -> ValueError:
    return ValueError(f"This release does not know the {part}. Upgrade tinygrad_mlp.")


def prepare(model: Module, description: Record, saved: Arrays) -> Callable[[], None]:
    """Check that the file fits `model`, and return the function that fills the model in."""
    tensors = model.named_tensors()
    require_same_layout(saved, tensors, "model")
    frozen = field(description, "frozen", list)
    records, own_records = field(description, "modules", dict), describe(model)["modules"]
    flags = []
    for name, module in _named_modules(model).items():
        # A module without tensors may have been added to a custom model since it was saved.
        if name in records or module is model:
            record = field(records, name, dict)
            _require_same_architecture(name, record, own_records[name])
            flags += [(module, flag, field(record, flag, bool)) for flag in _flags(module)]

    def fill_in() -> None:
        for name, tensor in tensors.items():
            tensor.data = saved[name]
            tensor.requires_grad = tensor.dtype.kind == "f" and name not in frozen
        for module, flag, value in flags:
            setattr(module, flag, value)

    return fill_in


def _require_same_architecture(name: str, saved: Record, own: Record) -> None:
    """Equal shapes are not enough: with another activation, the outputs are silently wrong."""
    if "custom" in (field(saved, "type", str), own["type"]):
        return
    for key in own:
        there, here = field(saved, key, object), own[key]
        if key not in ("training", "seeded") and _essence(there) != _essence(here):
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
