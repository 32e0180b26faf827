"""Giving each of the user's functions the arguments that it takes, of `params` and `args`."""

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

RATE = re.compile(r"(?i)lr|eta|alpha|rate|(l|learn|learning)_?rate|step_?size")


class Call(NamedTuple):
    """A function, and which items of `(params, *args, rate)` it gets."""

    function: Callable[..., Any]
    picks: Sequence[int]

    def __call__(self, values: Sequence[Any]) -> Any:
        return self.function(*(values[k] for k in self.picks))

    @property
    def takes_rate(self) -> bool:
        return -1 in self.picks


def planned(functions: Sequence[Callable[..., Any]], params: Any, count: int) -> list[Call]:
    """How to call each function, the loss first, when there are `count` further arguments.

    All of them in order, if that fits. Otherwise a function gets those that the loss has under
    the same names, or else the first few; and the rate, if it needs one.
    """
    is_own = [getattr(function, "__self__", None) is params for function in functions]
    lists = [parameters(function) for function in functions]
    # If no function has room for params, they all find the weights in global variables.
    room = [len(names) + own for (names, _), own in zip(lists, is_own, strict=True)]
    room[1:] = [
        n - any(map(RATE.fullmatch, names[-1:]))
        for n, (names, _) in zip(room[1:], lists[1:], strict=True)
    ]
    first_is_params = max(room) > count
    known: dict[str, int] = {}
    calls = []
    for function, own, (names, required) in zip(functions, is_own, lists, strict=True):
        picks = [*range(own or not first_is_params, count + 1)]
        if len(names) < len(picks):
            is_known = all(name in known for name in names[:required])
            picks = [known[x] for x in names if x in known] if is_known else picks[: len(names)]
        known = dict(zip(names, picks, strict=False)) | known
        missing = names[len(picks) : required]
        if missing and not (len(missing) == 1 and RATE.fullmatch(missing[0])):
            raise ValueError(
                f"{getattr(function, '__name__', 'Your function')} needs `{missing[0]}`, which "
                "is not among the arguments. Pass it after params, or wrap the call in a lambda."
            )
        calls.append(Call(function, picks + [-1] * len(missing)))
    return calls


def parameters(function: Callable[..., Any]) -> tuple[list[str], int]:
    """The names that `function` takes by position, and how many of them it must have."""
    try:
        found = [*inspect.signature(function).parameters.values()]
    except ValueError:  # some of NumPy's do not say
        found = [inspect.Parameter("args", inspect.Parameter.VAR_POSITIONAL)]
    named = [x for x in found if x.kind <= x.POSITIONAL_OR_KEYWORD]
    more = [f"*{k}" for x in found if x.kind == x.VAR_POSITIONAL for k in range(64)]
    return [x.name for x in named] + more, sum(x.default is x.empty for x in named)
