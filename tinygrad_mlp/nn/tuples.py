"""Whether a tuple holds several tables, or the rows of one. The code that will get it decides."""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from types import MethodType
from typing import Any

from tinygrad_mlp.nn.losses import LOSSES


def inputs_in(x: Any, model: Any) -> tuple[Any, ...]:
    """The model's arguments: the items of a tuple if `forward` takes several, or else `x` alone."""
    parts = x if isinstance(x, tuple) else (x,)
    forward = getattr(model, "forward", model)
    is_method = isinstance(forward, MethodType)
    least, most = _arity_of_method(forward.__func__) if is_method else _arity(forward)
    if least > 1 and not least <= len(parts) <= most:
        raise ValueError(
            f"The model takes {least} inputs, but x holds {len(parts)}. Pass a tuple with a table "
            "for each."
        )
    return parts if least > 1 or (1 < len(parts) <= most and _are_tables(parts)) else (x,)


def targets_in(y: Any, loss: Any) -> tuple[Any, ...]:
    """The items of a tuple of arrays if the loss is the user's own, or else `y` alone."""
    is_several = isinstance(y, tuple) and len(y) > 1 and _are_tables(y)
    return y if is_several and getattr(loss, "func", loss) not in LOSSES else (y,)


def lone_or_tuple(parts: Sequence[Any]) -> Any:
    """The way back from `inputs_in` and `targets_in`."""
    return parts[0] if len(parts) == 1 else tuple(parts)


def named(role: str, parts: Sequence[Any]) -> dict[str, Any]:
    """The parts by their names in messages: x, or x[0], x[1] and so on."""
    return {role if len(parts) == 1 else f"{role}[{k}]": part for k, part in enumerate(parts)}


def _are_tables(items: tuple[Any, ...]) -> bool:
    return all(getattr(item, "shape", ()) for item in items)


def _arity(function: Callable[..., Any]) -> tuple[int, float]:
    """The least and the most arguments that `function` takes by position."""
    parameters = inspect.signature(function).parameters.values()
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    is_open = any(p.kind is p.VAR_POSITIONAL for p in parameters)
    return sum(p.default is p.empty for p in positional), math.inf if is_open else len(positional)


@lru_cache  # a signature takes longer to read than a compiled step to run
def _arity_of_method(function: Callable[..., Any]) -> tuple[int, float]:
    least, most = _arity(function)
    return least - 1, most - 1
