"""Giving each of the user's functions the arguments that it takes, of `params` and `args`."""

import inspect
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple

from tinygrad_mlp.engine.sites import is_users_file

RATE = re.compile(r"(?i)lr|eta|alpha|rate|(l|learn|learning)_?rate|step_?size")


class Call(NamedTuple):
    """A function, and which items of `(params, *args, rate)` it gets.

    A name among the `picks` stands for a variable of the forward pass.
    """

    function: Callable[..., Any]
    picks: Sequence[int | str]

    def __call__(self, values: Sequence[Any], /, **results: Any) -> Any:
        return self.function(*(results[k] if isinstance(k, str) else values[k] for k in self.picks))

    def __str__(self) -> str:
        def spelled(pick: int | str) -> str:
            if isinstance(pick, str):
                return pick
            return {0: "params", -1: "lr"}.get(pick, f"args[{pick - 1}]")

        pairs = zip(parameters(self.function)[0], map(spelled, self.picks), strict=False)
        written = (x if name == x or name.startswith("*") else f"{name}={x}" for name, x in pairs)
        return f"{getattr(self.function, '__name__', 'function')}({', '.join(written)})"

    @property
    def results(self) -> list[str]:
        return [pick for pick in self.picks if isinstance(pick, str)]

    @contextmanager
    def gathering(self) -> Iterator[dict[str, Any]]:
        """The `results`, as the outermost of the user's functions that has each one leaves it."""
        if not self.results:
            yield {}
            return
        found: dict[str, list[tuple[int, Any]]] = {name: [] for name in self.results}
        results: dict[str, Any] = {}
        depth, profiler = 0, sys.getprofile()

        def listen(frame: FrameType, event: str, arg: Any) -> None:
            nonlocal depth
            if event in ("call", "return") and is_users_file(frame.f_code.co_filename):
                depth += 1 if event == "call" else -1
                for name in found.keys() & frame.f_locals.keys() if event == "return" else ():
                    found[name].append((depth, frame.f_locals[name]))

        sys.setprofile(listen)
        try:
            yield results
        finally:
            sys.setprofile(profiler if callable(profiler) else None)
        for name, values in found.items():
            top = min((level for level, _ in values), default=0)
            outermost = {id(value): value for level, value in values if level == top}
            if len(outermost) != 1:
                raise ValueError(
                    f"In {self}, the function needs `{name}`, and no one variable of the loss has "
                    "that name. Use the same name in both, or wrap the call in a lambda."
                )
            (results[name],) = outermost.values()

    @property
    def takes_rate(self) -> bool:
        return -1 in self.picks


def planned(functions: Sequence[Callable[..., Any]], params: Any, count: int) -> list[Call]:
    """How to call each function, the loss first, when there are `count` further arguments.

    All of them in order, if that fits. Otherwise a function gets those that the loss has under
    the same names, or else the first few; and the rate, if it needs one. One that needs more than
    there are gets all by name, from the loss's arguments or else from its variables.
    """
    is_own = [getattr(function, "__self__", None) is params for function in functions]
    lists = [parameters(function) for function in functions]
    # If no function has room for params, they all find the weights in global variables.
    room = [len(names) + own for (names, _), own in zip(lists, is_own, strict=True)]
    room[1:] = [
        n - any(map(RATE.fullmatch, names[-1:]))
        for n, (names, _) in zip(room[1:], lists[1:], strict=True)
    ]
    by_name = [
        k > 0 and room[k] - len(names) + required > count + 1
        for k, (names, required) in enumerate(lists)
    ]
    first_is_params = any(
        n > count for n, is_named in zip(room, by_name, strict=True) if not is_named
    )
    known: dict[str, int] = {}
    calls = []
    for function, own, (names, required), is_named in zip(
        functions, is_own, lists, by_name, strict=True
    ):
        if is_named:
            rate = {names[-1]: -1} if RATE.fullmatch(names[-1]) else {}
            calls.append(Call(function, [(rate | known).get(x, x) for x in names[:required]]))
            continue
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
