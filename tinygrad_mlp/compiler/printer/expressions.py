"""One step of a program as a NumPy expression, with no more brackets than it needs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from enum import IntEnum, auto
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.compiler.printer.generalize import ARANGE, EYE, SCALAR, TRI, Symbolic
from tinygrad_mlp.compiler.program import Var
from tinygrad_mlp.engine.core import Op
from tinygrad_mlp.ops.factors import Factorization
from tinygrad_mlp.ops.indexing import Slot


class Precedence(IntEnum):
    """How tightly an expression holds together, loosest first."""

    COMPARISON = auto()
    BITWISE = auto()
    SUM = auto()
    PRODUCT = auto()
    SIGN = auto()
    POWER = auto()
    ATOM = auto()


class Code(NamedTuple):
    text: str
    precedence: Precedence = Precedence.ATOM
    operator: str = ""

    def at_least(self, precedence: int) -> str:
        """The text, in brackets unless it holds together this tightly without."""
        return self.text if self.precedence >= precedence else f"({self.text})"


_OPERATORS = {
    kind: (symbol, precedence)
    for precedence, symbols in {
        Precedence.COMPARISON: {"less": "<", "less_equal": "<=", "equal": "=="}
        | {"greater": ">", "greater_equal": ">=", "not_equal": "!="},
        Precedence.BITWISE: {"bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"},
        Precedence.SUM: {"add": "+", "subtract": "-"},
        Precedence.PRODUCT: {"multiply": "*", "divide": "/", "matmul": "@"}
        | {"floor_divide": "//", "remainder": "%"},
    }.items()
    for kind, symbol in symbols.items()
}
_FACTOR_OPERATORS = ("*", "/", "@")
_METHODS = {"sum", "mean", "max", "min", "any", "all", "argmax", "argmin", "cumsum", "copy"}


def numpy_name(op: Op) -> str | None:
    """How to call `op`'s forward function, if that is one of NumPy's own."""
    name = getattr(op.forward, "__name__", "")
    for prefix, module in (("np", np), ("np.linalg", np.linalg)):
        if vars(module).get(name) is op.forward:
            return f"{prefix}.{name}"
    return getattr(op, "spelling", None)


def express(step: Var, code_of: Callable[[Var], Code]) -> Code:
    """The expression for `step`, given the code for the Vars that it uses."""
    assert step.op is not None
    args = [_operand(arg, step, code_of) for arg in step.args]
    if step.kind == "add" and _is_signed(step.args[1], args[1]) and step.dtype.kind == "f":
        return _binary("-", Precedence.SUM, args[0], _negated(step.args[1], args[1]))
    if step.kind in _OPERATORS:
        return _binary(*_OPERATORS[step.kind], *args)
    if step.op is SCALAR:
        return Code(f"{literal(step.dtype)}({args[0].text})")
    if step.op in (ARANGE, EYE, TRI):
        lengths = dict.fromkeys(arg.text for arg in args)
        usual = int if step.op is ARANGE else float
        return _call(f"np.{step.op.name}", [*lengths, *_dtype_unless(usual, step)])

    subject, texts = args[0].at_least(Precedence.ATOM), [arg.text for arg in args]
    match step.kind:
        case "negative":
            return _negated(step.args[0], args[0])
        case "power":
            return Code(f"{subject}**{args[1].at_least(Precedence.SIGN)}", Precedence.POWER)
        case "index":
            return Code(f"{subject}[{subscript(step.settings['key'], texts[1:])}]")
        case "transpose":
            return Code(f"{subject}.{_transposition(tuple(step.settings['axes']))}")
        case "reshape":
            return _call(f"{subject}.reshape", map(literal, step.settings["shape"] or [()]))
        case "astype":
            return _call(f"{subject}.astype", [literal(step.dtype)])
        case "broadcast_to":
            return _broadcast(step, texts[0])
        case "concatenate" | "stack":
            return Code(f"np.{step.kind}([{', '.join(texts)}], axis={step.settings['axis']})")
        case "diagonal":
            return Code(f"{subject}.diagonal({step.settings['offset']}, -2, -1)")
        case "vectors_of":
            return Code(f"{subject}[..., :-1]")
        case "solve_vector":
            column = f"{args[1].at_least(Precedence.ATOM)}[..., None]"
            return Code(f"np.linalg.solve({texts[0]}, {column})[..., 0]")
        case "convolve" if step.ndim > 1:
            batched = 'np.vectorize(np.convolve, signature="(n),(m),()->(k)")'
            return _call(batched, [*texts, literal(step.settings["mode"])])
    is_numpys = step.kind in _METHODS or step.kind in ("count_nonzero", "argsort")
    keywords = [
        f"{key}={literal(value[0] if key == 'axis' and np.shape(value) == (1,) else value)}"
        for key, value in step.settings.items()
        if not (is_numpys and (value is None or value is False))  # as by default
    ]
    if step.kind in _METHODS:
        return _call(f"{subject}.{step.kind}", keywords)
    call = _call(numpy_name(step.op) or step.op.name, [*texts, *keywords])
    return (
        _packed(call.text, step, step.op.has_flag) if isinstance(step.op, Factorization) else call
    )


def literal(value: Any) -> str:
    """Source that evaluates to `value`: a setting, a number or an array."""
    if isinstance(value, np.dtype):
        return f"np.{value.name}"
    if isinstance(value, np.ndarray | np.generic):
        numbers, dtype = literal(value.tolist()), literal(value.dtype)
        if value.size == 0:
            return f"np.zeros({value.shape}, {dtype})"
        return f"np.array({numbers}, {dtype})" if value.ndim else f"{dtype}({numbers})"
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(literal, value))}{',' * (len(value) == 1)})"
    if isinstance(value, float) and not math.isfinite(value):
        return repr(value).replace("inf", "np.inf").replace("nan", "np.nan")
    return "..." if value is Ellipsis else repr(value)


def subscript(key: tuple[Any, ...], arrays: Iterable[str]) -> str:
    """What goes between the square brackets for `key`, with `arrays` in its slots."""
    remaining = iter(arrays)

    def part(entry: Any) -> str:
        if not isinstance(entry, slice):
            return next(remaining) if entry is Slot.ARRAY else literal(entry)
        bounds = ("" if n is None else repr(n) for n in (entry.start, entry.stop, entry.step))
        return ":".join(bounds).removesuffix(":")

    return ", ".join(map(part, key)) or "()"


def zeros(like: Var) -> str:
    return _call("np.zeros", [literal(like.shape), *_dtype_unless(float, like)]).text


def _operand(arg: Any, step: Var, code_of: Callable[[Var], Code]) -> Code:
    if not isinstance(arg, Var):
        return _number(arg)
    # A plain 2.0 will do for np.float32(2.0) where another operand sets the dtype.
    operands = step.sources[step.kind == "where" :] if step.is_elementwise and not arg.shape else []
    if arg.constant is not None and any(
        other.constant is None and other.dtype == arg.dtype for other in operands
    ):
        return _number(arg.constant.item())
    return code_of(arg)


def _negated(arg: Any, code: Code) -> Code:
    """`-a * b` is the same number whichever is done first, so it needs no brackets."""
    if _is_signed(arg, code):
        return code._replace(text=code.text[1:])
    if code.operator in _FACTOR_OPERATORS and _starts_with_float(arg):
        return code._replace(text=f"-{code.text}")
    return Code(f"-{code.at_least(Precedence.POWER)}", Precedence.SIGN)


def _is_signed(arg: Any, code: Code) -> bool:
    """Whether `code` begins with a minus sign that governs all of it."""
    is_one_term = code.precedence == Precedence.SIGN or code.operator in _FACTOR_OPERATORS
    return code.text.startswith("-") and is_one_term and _starts_with_float(arg)


def _starts_with_float(product: Any) -> bool:
    """Whether its first factor can take a minus sign, as a mask or an unsigned integer cannot."""
    while isinstance(product, Var) and product.dtype.kind == "f":
        if product.kind not in ("multiply", "divide", "matmul"):
            return True
        product = product.args[0]
    return not isinstance(product, Var)


def _number(number: Any) -> Code:
    text = literal(number)
    if isinstance(number, Symbolic) and text != "n":
        return Code(text, Precedence.SUM if " + " in text or " - " in text else Precedence.PRODUCT)
    return Code(text, Precedence.SIGN if text.startswith("-") else Precedence.ATOM)


def _binary(symbol: str, precedence: Precedence, left: Code, right: Code) -> Code:
    # Python needs no brackets in `a @ b * c` or `a & b | c`, but a reader does.
    chains = left.operator == symbol or {left.operator, symbol} <= {"", "+", "-", "*", "/"}
    chains = chains and precedence > Precedence.COMPARISON
    text = f"{left.at_least(precedence + (not chains))} {symbol} {right.at_least(precedence + 1)}"
    return Code(text, precedence, symbol)


def _call(function: str, arguments: Iterable[str]) -> Code:
    return Code(f"{function}({', '.join(arguments)})")


def _packed(factors: str, step: Var, has_flag: bool) -> Code:
    batch = step.shape[:-1]
    if has_flag:
        factors = f"[*{factors}, {zeros(Var(batch, step.dtype))}]"
    if not batch:
        return Code(f"np.concatenate({factors}, axis=None)")
    rows = f"[part.reshape{literal((*batch, -1))} for part in {factors}]"
    return Code(f"np.concatenate({rows}, axis=-1)")


def _dtype_unless(usual: type, var: Var) -> list[str]:
    return [] if var.dtype == usual else [f"dtype={literal(var.dtype)}"]


def _transposition(axes: tuple[int, ...]) -> str:
    order = tuple(range(len(axes)))
    if axes == order[::-1]:
        return "T"
    return "mT" if axes == (*order[:-2], *order[:-3:-1]) else f"transpose{axes}"


def _broadcast(step: Var, source: str) -> Code:
    shape, small = literal(step.shape), step.args[0]
    if small.shape:
        return _call("np.broadcast_to", [source, shape])
    if small.constant is not None and small.constant == 1:
        return _call("np.ones", [shape, *_dtype_unless(float, step)])
    if small.constant is not None and not any(small.constant.tobytes()):
        return Code(zeros(step))
    return _call("np.full", [shape, source])
