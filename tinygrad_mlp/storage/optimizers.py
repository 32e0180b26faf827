"""An optimizer as JSON and arrays, and back: all that it takes to resume training exactly."""

import copy
import dataclasses
from collections.abc import Callable
from itertools import zip_longest
from typing import Any

from tinygrad_mlp.engine.core import Tensor
from tinygrad_mlp.nn.module import Module
from tinygrad_mlp.optim import SGD, Adam, CosineDecay, Optimizer, Schedule, StepDecay
from tinygrad_mlp.storage.file import Arrays, Record, damaged, field, mismatch, require_same_layout

_PREFIX = "optimizer/"  # no attribute's name has a slash, so no weight's name starts like this
_COMMON = ("weight_decay", "clip_norm", "clip_value")
_SETTINGS: dict[type[Optimizer], tuple[str, ...]] = {
    SGD: ("momentum", "nesterov", *_COMMON),
    Adam: ("betas", "eps", *_COMMON),
    Optimizer: _COMMON,
}
_SCHEDULES: dict[str, Any] = {"StepDecay": StepDecay, "CosineDecay": CosineDecay}


def arrays(optimizer: Optimizer) -> Arrays:
    """The values of the optimizer's state, under names that no model uses."""
    return {_PREFIX + name: tensor.numpy() for name, tensor in optimizer.state.items()}


def separate(saved: Arrays) -> tuple[Arrays, Arrays]:
    """A file's arrays, as those of the model and those of the optimizer."""
    weights = {name: array for name, array in saved.items() if not name.startswith(_PREFIX)}
    state = {name.removeprefix(_PREFIX): saved[name] for name in saved if name not in weights}
    return weights, state


def describe(optimizer: Optimizer, model: Module) -> Record:
    """All that there is to know about the optimizer, except for the values of its state."""
    return {
        "type": type(optimizer).__name__,
        "params": _param_names(optimizer, model),
        "settings": {name: getattr(optimizer, name) for name in _SETTINGS[_family(optimizer)]},
        "lr": optimizer.lr,
        "schedule": _describe_schedule(optimizer.schedule),
        "epoch": optimizer.epoch,
        "shuffle_seed": optimizer.shuffle_seed,
    }


def _family(optimizer: Optimizer) -> type[Optimizer]:
    return next(family for family in _SETTINGS if isinstance(optimizer, family))


def _param_names(optimizer: Optimizer, model: Module) -> list[str | None]:
    """None stands for a constant that the model has replaced since, which no step touches."""
    names = {id(tensor): name for name, tensor in model.named_tensors().items()}
    if any(param.requires_grad and id(param) not in names for param in optimizer.params):
        raise ValueError(
            "The optimizer updates a Tensor that is not part of the model. Create the optimizer "
            "from this model's parameters(), and keep every trained Tensor in the model."
        )
    return [names.get(id(param)) for param in optimizer.params]


def _describe_schedule(schedule: Any) -> Record | None:
    if type(schedule) in _SCHEDULES.values():
        return {"type": type(schedule).__name__, "settings": dataclasses.asdict(schedule)}
    return None if schedule is None else {"type": "custom"}


def prepare(
    optimizer: Optimizer, model: Module, description: Record, saved: Arrays
) -> Callable[[], None]:
    """Check that the file fits `optimizer`, and return the function that fills it in."""
    if "optimizer" not in description:
        raise ValueError("It was saved without an optimizer. Load it without one.")
    record, own = field(description, "optimizer", dict), describe(optimizer, model)
    if field(record, "type", object) != own["type"]:
        raise mismatch("the 'type'", record["type"], own["type"], "optimizer")
    pairs = zip_longest(field(record, "params", list), own["params"], fillvalue="")
    if any("" in pair or (None not in pair and pair[0] != pair[1]) for pair in pairs):
        raise mismatch("the 'params'", record["params"], own["params"], "optimizer")
    checked = _stand_in(optimizer, record)
    settings = {name: getattr(checked, name) for name in own["settings"]}

    # Which state there must be can depend on the settings, as velocities do on momentum.
    configured = copy.copy(optimizer)
    vars(configured).update(settings)
    needed = {name: Tensor(value) for name, value in configured.initial_state()}
    require_same_layout(
        {name: saved[name] for name in needed if name in saved}, needed, "optimizer"
    )

    def fill_in() -> None:
        state = optimizer.state
        for name in state.keys() - saved.keys():
            del state[name]
        for name, array in saved.items():  # in the same Tensors, which a compiled step may hold
            state.setdefault(name, Tensor(array)).hold(array)
        vars(optimizer).update(settings, shuffle_seed=checked.shuffle_seed)
        optimizer.lr = checked.lr
        optimizer.schedule = checked.schedule
        optimizer.epoch = checked.epoch  # last, since it asks the schedule for the rate

    return fill_in


def _stand_in(optimizer: Optimizer, record: Record) -> Optimizer:
    """A throwaway optimizer with the saved settings, so that its constructor checks them."""
    family, saved = _family(optimizer), field(record, "settings", dict)
    settings = {name: field(saved, name, object) for name in _SETTINGS[family]}
    lr, epoch = field(record, "lr", float | int), field(record, "epoch", int)
    seed, schedule = field(record, "shuffle_seed", int | None), _schedule(optimizer, record)
    if min(epoch, seed or 0) < 0:
        raise damaged("its optimizer's epoch or seed is negative")
    try:
        stand_in = family(optimizer.params, lr, **settings)
        stand_in.schedule, stand_in.shuffle_seed = schedule, seed
        stand_in.epoch = epoch
    except (TypeError, ValueError, ArithmeticError) as error:
        raise damaged(f"its optimizer's settings are invalid ({error})") from None
    return stand_in


def _schedule(optimizer: Optimizer, record: Record) -> Schedule | None:
    match field(record, "schedule", dict | None):
        case None:
            return None
        case {"type": "custom"} if optimizer.schedule is not None:
            return optimizer.schedule
        case {"type": "custom"}:
            raise ValueError(
                "The learning rate followed a custom schedule, and a file holds no code. "
                "Give the optimizer that schedule as its lr, and load again."
            )
        case {"type": str(kind), "settings": saved} if kind in _SCHEDULES:
            names = [setting.name for setting in dataclasses.fields(_SCHEDULES[kind])]
            schedule: Schedule = _SCHEDULES[kind](*(field(saved, n, float | int) for n in names))
            return schedule
        case other:
            raise damaged(f"{other!r:.80} is not a schedule")
