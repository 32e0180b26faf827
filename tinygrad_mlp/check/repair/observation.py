"""One run of the user's code, watched: what each expression gave, and what else was in scope."""

from __future__ import annotations

import ast
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cached_property
from types import FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.check.common.backup import members
from tinygrad_mlp.check.repair.source import Function
from tinygrad_mlp.engine.dispatch import Array
from tinygrad_mlp.engine.sites import Site, is_users_file

_HOOK = "__observer__"
_WATCHED_VISITS = {1, 2, 3, 6, 23}  # a few turns of a loop stand for all
_MOST_NAMES = 250
_SAMPLE = 48
_COMPREHENSIONS = (ast.ListComp, ast.GeneratorExp, ast.SetComp)


class Glimpse(NamedTuple):
    """A value's `sort`, its shape and a few of its numbers, taken at the same places in each."""

    sort: str  # "real", "whole" (a Python int), "function", or the name of its type
    shape: tuple[int, ...] = ()
    sample: Array = np.zeros(0)

    @classmethod
    def of(cls, value: Any, name: str = "") -> Glimpse:
        if isinstance(value, int | np.integer) and not isinstance(value, bool):
            is_amount = name.endswith((".grad", ".data"))  # it starts at 0 or 1, but is no index
            return cls("real" if is_amount else "whole", (), np.array([value], float))
        if isinstance(value, float | np.floating | np.bool_ | bool):
            return cls("real", (), np.array([value], float))
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            stride = value.size // _SAMPLE | 1
            return cls("real", value.shape, np.asarray(value).flat[::stride].astype(float))
        if isinstance(value, FunctionType | MethodType):
            return cls("function")
        return cls(type(value).__name__)

    @property
    def is_mask(self) -> bool:
        """Whether it holds zeros and one other number, as for dropout."""
        return len(np.unique(self.sample)) == 2 and not self.sample.all()


@dataclass
class Visit:
    """One time that a statement ran."""

    scope: dict[str, Any]  # by the text that would fetch each
    values: dict[ast.AST, Glimpse] = field(default_factory=dict)


@dataclass(eq=False)
class Statement:
    """A statement that ran, or the body of a lambda or comprehension, which has its own scope."""

    function: Function
    node: ast.AST
    expressions: list[ast.expr] = field(default_factory=list)
    visits: list[Visit] = field(default_factory=list)
    count: int = 0
    current: Visit | None = None

    @property
    def site(self) -> Site:
        return self.function.site(self.function.source.span(self.node)[0])

    @property
    def only_calls(self) -> bool:
        """Whether all it does is to call one of the user's functions."""
        return (
            self.value(getattr(getattr(self.node, "value", None), "func", self.node)).sort
            == "function"
        )

    @property
    def only_zeros(self) -> bool:
        """Whether it merely starts a sum."""
        return not any(
            x and x.sample.any() for x in self.values(getattr(self.node, "value", self.node))
        )

    def values(self, node: ast.AST) -> list[Glimpse | None]:
        return [visit.values.get(node) for visit in self.visits]

    def value(self, node: ast.AST) -> Glimpse:
        return next(filter(None, self.values(node)), Glimpse("unseen"))

    @cached_property
    def variables(self) -> dict[str, list[Glimpse]]:
        """What was in scope at every visit."""
        scopes = [visit.scope for visit in self.visits]
        names = [name for name in scopes[0] if all(name in scope for scope in scopes)]
        return {name: [Glimpse.of(scope[name], name) for scope in scopes] for name in names}

    def oddity(self, name: str) -> float:
        """How odd it would be to use a variable here. One that is never read is being missed."""
        function = self.function
        owner, _, attribute = name.rpartition(".")
        if owner == "self":
            return (
                -0.3
                if function.mentions(name, in_class=True) == 1
                else 0.1 * (not function.mentions(name))
            )
        if uses := function.mentions(name):
            is_local = name in function.code.co_varnames or name in function.code.co_cellvars
            return -0.3 * (
                uses == 1
                and (is_local or name not in function.objects[0].__globals__)
                and name.isidentifier()
            )
        is_half_there = function.mentions(owner) and f".{attribute}" in function.text
        return 0.05 if owner and is_half_there else 0.3 + 0.2 * name.count("[")

    def like(self, node: ast.AST, broadcast: bool = False) -> list[str]:
        """The variables with the sort and shape of `node`; of those that are equal, the first."""

        def fits(value: Glimpse | None, other: Glimpse) -> bool:
            if value is None or (value.sort, value.shape) == (other.sort, other.shape):
                return True
            if not broadcast or other.sort != "real" or len(other.shape) > len(value.shape):
                return False
            return all(
                n in (1, m) for m, n in zip(value.shape[::-1], other.shape[::-1], strict=False)
            )

        distinct: dict[Any, str] = {}
        values = self.values(node)
        for name, others in self.variables.items():
            if all(map(fits, values, others)):
                is_numbers = others[0].sort == "real" and others[0].sample.any()
                key = tuple(other.sample.tobytes() for other in others) if is_numbers else name
                distinct.setdefault(key, name)
        return [*distinct.values()]

    @cached_property
    def helpers(self) -> list[str]:
        """The user's functions of one argument, as calls with "{}" in its place."""
        calls = []
        for name, value in self.visits[0].scope.items():
            if isinstance(value, FunctionType | MethodType) and hasattr(value, "__code__"):
                code, defaults = value.__code__, getattr(value, "__defaults__", None) or ()
                names = code.co_varnames[isinstance(value, MethodType) : code.co_argcount]
                if is_users_file(code.co_filename) and len(names) - len(defaults) == 1:
                    flags = [n for n, d in zip(names[1:], defaults, strict=True) if d is False]
                    calls += [f"{name}({{}})", *(f"{name}({{}}, {flag}=True)" for flag in flags)]
        return calls

    @cached_property
    def numpy(self) -> str:
        """What the user calls NumPy, if they import it."""
        return next((k for k, v in self.function.objects[0].__globals__.items() if v is np), "")


def observe(functions: Sequence[Function], run: Callable[[], object]) -> list[Statement]:
    """The statements of `functions` that `run` reaches, in the order in which it first does."""
    observer = _Observer()
    with ExitStack() as undo:
        for function in functions:
            namespace = function.objects[0].__globals__
            undo.callback(namespace.pop, _HOOK, None)
            namespace[_HOOK] = observer
            undo.enter_context(function.installed(observer.instrumented(function)))
        run()
    return observer.reached


class _Observer:
    """Rewrites `a = b + c` as `enter(0); a = see(1, see(2, b) + see(3, c))`, and listens."""

    def __init__(self) -> None:
        self.watched: list[tuple[Statement, ast.AST]] = []
        self.reached: list[Statement] = []
        self.paths: dict[Function, dict[str, Any]] = {}

    def enter(self, k: int) -> None:
        statement, _ = self.watched[k]
        statement.count += 1
        statement.current = None
        if statement.count in _WATCHED_VISITS:
            self.reached += [statement] * (statement.count == 1)
            statement.current = Visit(_scope(sys._getframe(1), self.paths[statement.function]))
            statement.visits.append(statement.current)

    def see(self, k: int, value: Any) -> Any:
        statement, node = self.watched[k]
        if statement.current and node not in statement.current.values:
            is_added = isinstance(statement.node, ast.AugAssign) and node is statement.node.value
            named = statement.node.target if is_added else node  # type: ignore[attr-defined]
            statement.current.values[node] = Glimpse.of(value, f".{getattr(named, 'attr', '')}")
        return value

    def instrumented(self, function: Function) -> ast.Module:
        source = function.source
        self.paths[function] = {
            text: compile(ast.unparse(node), "", "eval")
            for node in ast.walk(source.tree)
            if isinstance(node, ast.Attribute | ast.Subscript) and _only_fetches(node)
            if "\n" not in (text := source.of(node))
        }

        # A closure sees only what it mentions, and what it fails to mention may be its mistake.
        outer = [*function.code.co_varnames, *function.code.co_cellvars]
        (mention,) = ast.parse(f"0 if 1 else [{', '.join(outer)}]").body

        def call(method: str, statement: Statement, node: ast.AST, *args: Any) -> ast.Call:
            self.watched.append((statement, node))
            hook = ast.Attribute(ast.Name(_HOOK, ast.Load()), method, ast.Load())
            return ast.Call(hook, [ast.Constant(len(self.watched) - 1), *args], [])

        def rewritten(node: Any, statement: Statement | None) -> Any:
            if isinstance(node, list):
                parts = [rewritten(part, statement) for part in node]
                return [x for part in parts for x in (part if isinstance(part, list) else [part])]
            if not isinstance(node, ast.AST) or isinstance(node, _LEFT_ALONE):
                return node
            parent = source.parents.get(node)
            is_body = isinstance(parent, (ast.Lambda, *_COMPREHENSIONS)) and isinstance(
                node, ast.expr
            )
            begins = (is_body or isinstance(node, _STATEMENTS)) and function.holds(
                source.span(node)
            )
            if begins:
                statement = Statement(function, node)
            copy: Any = type(node)(**{k: rewritten(v, statement) for k, v in ast.iter_fields(node)})
            if isinstance(node, ast.FunctionDef) and source.span(node)[0] > len(function.head):
                copy.body.append(mention)
            if statement and isinstance(node, ast.expr) and _has_value(node, parent):
                statement.expressions.append(node)
                copy = call("see", statement, node, copy)
            if not (begins and statement):
                return copy
            enter = call("enter", statement, node)
            return ast.BoolOp(ast.Or(), [enter, copy]) if is_body else [ast.Expr(enter), copy]

        tree: ast.Module = ast.fix_missing_locations(rewritten(source.tree, None))
        return tree


_STATEMENTS = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Return, ast.Expr, ast.For, ast.If)
_LEFT_ALONE = (ast.Assert, ast.Raise, ast.pattern, ast.arguments)


def _has_value(node: ast.expr, parent: ast.AST | None) -> bool:
    if isinstance(node, ast.Slice | ast.Starred | ast.FormattedValue):
        return False
    if isinstance(parent, ast.JoinedStr) or (isinstance(node, ast.Name) and node.id == "super"):
        return False
    return isinstance(getattr(node, "ctx", ast.Load()), ast.Load)


def _only_fetches(node: ast.AST) -> bool:
    calls = (part.func for part in ast.walk(node) if isinstance(part, ast.Call))
    return all(getattr(f, "id", "") in ("str", "len", "range") for f in calls)


def _scope(frame: FrameType, paths: dict[str, Any]) -> dict[str, Any]:
    """What the code at `frame` could use, the likeliest first: `a`, `self.z`, `hs[t]`."""
    local = dict(frame.f_locals)
    while frame.f_code.co_name in ("<listcomp>", "<genexpr>") and frame.f_back:
        frame = frame.f_back
        local = dict(frame.f_locals) | local
    scope = {name: value for name, value in local.items() if name.isidentifier()}
    for text, code in paths.items():
        with suppress(Exception):  # it may be meant for another place in the function
            if not text.endswith(".T") and not _is_defaulting(text, local):
                scope[text] = eval(code, frame.f_globals, local)
    for name, value in frame.f_globals.items():
        is_useful = isinstance(value, FunctionType | float | int | np.ndarray)
        if not name.startswith("_") and (is_useful or name in frame.f_code.co_names):
            scope.setdefault(name, value)
    subscripts = Counter(re.findall(r"\[(\w+)", " ".join(paths)))
    indices = {name: local[name] for name in subscripts if type(local.get(name)) is int}
    for name, k in [*indices.items()][:2]:
        indices |= {f"{name} - 1": k - 1, f"{name} + 1": k + 1}
    waiting = [*scope.items()]
    for text, value in waiting:
        for suffix, part in _parts(value, indices):
            if len(scope) < _MOST_NAMES and text + suffix not in scope:
                scope[text + suffix] = part
                waiting.append((text + suffix, part))
    return scope


def _is_defaulting(text: str, local: dict[str, Any]) -> bool:
    """Whether looking would add an entry, as it does to a defaultdict."""
    return hasattr(type(local.get(text.partition("[")[0])), "__missing__")


def _parts(value: Any, indices: dict[str, int]) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        yield from ((f'["{k}"]', v) for k, v in value.items() if str(k).isidentifier())
        yield from ((f"[{name}]", value[k]) for name, k in indices.items() if k in value)
    elif isinstance(value, list | tuple) and value:
        places = indices or {str(k): k for k in range(min(len(value), 4))}
        yield from (
            (f"[{s}]", value[k])
            for s, k in (places | {"-1": -1}).items()
            if -len(value) <= k < len(value)
        )
    elif not isinstance(value, ModuleType | type | FunctionType | MethodType | np.ndarray):
        yield from ((f".{name}", part) for name, part in members(value) if "__" not in name)
        for name, method in vars(type(value)).items():
            if isinstance(method, FunctionType | staticmethod) and not name.startswith("__"):
                yield f".{name}", method.__get__(value)
