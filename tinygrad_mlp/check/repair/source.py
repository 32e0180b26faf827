"""The user's functions as text, which is edited and recompiled in memory. No file is written."""

from __future__ import annotations

import ast
import difflib
import gc
import linecache
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, takewhile
from operator import eq
from textwrap import dedent
from types import CodeType, FunctionType
from typing import Any, TypeAlias

from tinygrad_mlp.engine.sites import Site

Span: TypeAlias = tuple[int, int]

# Parentheses that an edit puts around what it moves. `tidied` drops those that are not needed.
OPEN, CLOSE = "\x02", "\x03"


class Text:
    """Source code with its syntax tree, and the way from a node to its characters."""

    def __init__(self, text: str) -> None:
        self.text, self.tree = text, ast.parse(text)
        self._lines = text.split("\n")
        self._starts = [0, *accumulate(len(line) + 1 for line in self._lines)]

    def span(self, node: Any) -> Span:
        start = self._offset(node.lineno, node.col_offset)
        return start, self._offset(node.end_lineno, node.end_col_offset)

    def of(self, node: ast.AST) -> str:
        return self.text[slice(*self.span(node))]

    def indent(self, node: Any) -> str:
        line: str = self._lines[node.lineno - 1]
        return line[: len(line) - len(line.lstrip())]

    @cached_property
    def parents(self) -> dict[ast.AST, ast.AST]:
        return {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        """`node`, and each node that holds it, innermost first."""
        yield node
        while node in self.parents:
            yield (node := self.parents[node])

    def _offset(self, line: int, column: int) -> int:
        return self._starts[line - 1] + len(
            self._lines[line - 1].encode()[:column].decode(errors="ignore")
        )


@dataclass(frozen=True, eq=False)
class Function:
    """A `def` or `lambda` of the user's, with all that is nested in it.

    `text` compiles by itself: between `head` and `tail`, the definition keeps its indentation and
    the variables of its closure. `objects` are the live functions that were made from it.
    """

    code: CodeType
    objects: list[FunctionType]
    file: Text
    place: Span  # in the file
    head: str
    tail: str
    text: str

    @cached_property
    def source(self) -> Text:
        return Text(self.text)

    def mentions(self, name: str, in_class: bool = False) -> int:
        """How often a variable is written, outside comments: here, or in the whole class."""
        return self._words[in_class][name]

    @cached_property
    def _words(self) -> list[Counter[str]]:
        classes = (x for x in ast.walk(self.file.tree) if isinstance(x, ast.ClassDef))
        homes = [x for x in classes if self.file.span(x)[0] < self.place[0] < self.file.span(x)[1]]
        return [
            Counter(
                node.arg if isinstance(node, ast.arg) else text.of(node)
                for node in ast.walk(tree)
                if isinstance(node, ast.Name | ast.Attribute | ast.Subscript | ast.arg)
            )
            for text, tree in [
                (self.source, self.source.tree),
                (self.file, homes[-1] if homes else self.file.tree),
            ]
        ]

    def holds(self, span: Span) -> bool:
        """Whether these characters are the user's own."""
        return len(self.head) <= span[0] and span[1] <= len(self.text) - len(self.tail)

    def edited(self, span: Span, new: str) -> Function:
        new = new.replace(OPEN, "(").replace(CLOSE, ")")
        return replace(self, text=self.text[: span[0]] + new + self.text[span[1] :])

    def tidied(self, span: Span, new: str) -> Function:
        """Like `edited`, with no more parentheses than it takes."""
        meaning = ast.dump(self.edited(span, new).source.tree)
        while pair := re.search(f"{OPEN}([^{OPEN}{CLOSE}]*){CLOSE}", new):
            before, after = new[: pair.start()], new[pair.end() :]
            new = f"{before}({pair[1]}){after}"
            with suppress(SyntaxError):
                if ast.dump(self.edited(span, before + pair[1] + after).source.tree) == meaning:
                    new = before + pair[1] + after
        return self.edited(span, new)

    def compiled(self, tree: ast.Module | None = None) -> CodeType:
        code: CodeType = compile(
            tree or self.text, self.code.co_filename, "exec", dont_inherit=True
        )
        for _ in range(2 if self.head else 1):
            code = [inner for inner in code.co_consts if isinstance(inner, CodeType)][-1]
        return code

    @contextmanager
    def installed(self, tree: ast.Module | None = None) -> Iterator[None]:
        """For a while, the user's functions run this text, or else `tree`."""
        code, before = self.compiled(tree), [function.__code__ for function in self.objects]
        try:
            for function in self.objects:
                function.__code__ = code
            yield
        finally:
            for function, old in zip(self.objects, before, strict=True):
                function.__code__ = old

    @property
    def definition(self) -> str:
        return self.text[len(self.head) : len(self.text) - len(self.tail)]

    def lines(self) -> list[str]:
        """The lines of the file, with this function's edits."""
        return _spliced(self.file.text, [self]).split("\n")

    def site(self, offset: int) -> Site:
        """Where a character of `text` stands in the file as it is, without any edit."""
        row = self.file.text.count("\n", 0, self.place[0])
        row += self.text.count("\n", len(self.head), offset)
        matcher = difflib.SequenceMatcher(None, self.lines(), self.file.text.split("\n"), False)
        _, start, _, first, end = next(op for op in matcher.get_opcodes() if op[1] <= row < op[2])
        return Site(self.code.co_filename, max(min(first + row - start + 1, end), 1))

    def difference(self, edited: Function) -> tuple[str, str]:
        """The lines that an edit changes, before and after."""
        old, new = self.lines(), edited.lines()
        start = shared_start(old, new)
        start -= old[start:] == new[len(new) - len(old) + start :]  # show what a new line follows
        kept = shared_start(old[:start:-1], new[start:][::-1])
        before, after = (dedent("\n".join(x[start : len(x) - kept])) for x in (old, new))
        return before, after


def shared_start(a: Sequence[str], b: Sequence[str]) -> int:
    """How many characters, or lines, are the same before the first that differ."""
    return sum(1 for _ in takewhile(bool, map(eq, a, b)))


def editable(codes: Collection[CodeType]) -> list[Function]:
    """The outermost of these functions whose source can be found."""
    live = [thing for thing in gc.get_referrers(*codes) if isinstance(thing, FunctionType)]
    files: dict[str, Text] = {}
    for name in {code.co_filename for code in codes}:
        linecache.checkcache(name)
        with suppress(SyntaxError):
            files[name] = Text("".join(linecache.getlines(name)))
    found = [
        _function(code, [f for f in live if f.__code__ is code], file, node)
        for code in codes
        if (file := files.get(code.co_filename)) and (node := _definition(code, file))
    ]

    def is_within(inner: Function, outer: Function) -> bool:
        return inner.file is outer.file and outer.place[0] < inner.place[0] < outer.place[1]

    return [f for f in found if f.objects and not any(is_within(f, other) for other in found)]


def patch(functions: Iterable[Function]) -> str:
    """A unified diff from the user's files to these edited functions."""
    by_file: dict[str, list[Function]] = {}
    for function in functions:
        by_file.setdefault(function.code.co_filename, []).append(function)
    lines: list[str] = []
    for name, edited in by_file.items():
        old = edited[0].file.text
        path = name.removeprefix(os.getcwd() + os.sep)
        versions = (re.findall(".*\n", text) for text in (old, _spliced(old, edited)))
        lines += difflib.unified_diff(next(versions), next(versions), path, path)
    return "".join(lines)


def _spliced(text: str, functions: list[Function]) -> str:
    for function in sorted(functions, key=lambda function: function.place, reverse=True):
        text = text[: function.place[0]] + function.definition + text[function.place[1] :]
    return text


def _definition(code: CodeType, file: Text) -> ast.FunctionDef | ast.Lambda | None:
    """The node that `code` was compiled from. Lambdas on one line differ in their columns."""
    steps = [(a, c) for a, b, c, d in code.co_positions() if a and c is not None and d]
    for node in ast.walk(file.tree):  # outermost first
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            if min([node.lineno, *(x.lineno for x in node.decorator_list)]) == code.co_firstlineno:
                return node
        elif isinstance(node, ast.Lambda) and code.co_name == "<lambda>":
            start = node.body.lineno, node.body.col_offset
            if node.lineno == code.co_firstlineno and start in steps:
                return node
    return None


def _function(
    code: CodeType, objects: list[FunctionType], file: Text, node: ast.FunctionDef | ast.Lambda
) -> Function:
    free = ", ".join(code.co_freevars)
    # A function can only be given code with the same free variables, so the tail mentions them.
    mention = f"0 if 1 else [{free}]"
    if isinstance(node, ast.Lambda):
        head, tail = f"def _({free}): return (", f" if 1 else [{free}])" if free else ")"
    elif not node.col_offset:
        head = tail = ""
    elif isinstance(owner := file.parents[node], ast.ClassDef) and not free:
        head, tail = f"class {owner.name}:\n{file.indent(node)}", ""  # for names such as self.__w
    else:
        is_one_line = file.indent(node.body[0]) == file.indent(node)
        head = f"def _({free}):\n{file.indent(node)}"
        tail = f"; {mention}" if is_one_line else f"\n{file.indent(node.body[0])}{mention}"
    return Function(code, objects, file, file.span(node), head, tail, head + file.of(node) + tail)
