"""Write a traced function out as a module that a person might have written."""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Callable, Iterator
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from tinygrad_mlp.compiler.printer.expressions import Code, express, literal, numpy_name
from tinygrad_mlp.compiler.printer.generalize import Generalization
from tinygrad_mlp.compiler.printer.listing import Line, Listing
from tinygrad_mlp.compiler.printer.names import Namer, identifier, one_line
from tinygrad_mlp.compiler.printer.tidy import Tidier
from tinygrad_mlp.compiler.program import Program, Var
from tinygrad_mlp.engine.core import Op
from tinygrad_mlp.engine.trees import Tree, leaves
from tinygrad_mlp.learn.derive.arguments import Arguments, DeriveError, Placeholder
from tinygrad_mlp.learn.derive.batch import Batch
from tinygrad_mlp.learn.derive.naming import Naming
from tinygrad_mlp.learn.derive.tracing import AnnotatedTracing
from tinygrad_mlp.ops.define import OPS

MOST_CAPTURED = 10_000  # elements of one array that the function captures
_WIDTH = 100
_wrapped = partial(textwrap.wrap, width=_WIDTH - 4, break_long_words=False, break_on_hyphens=False)
_BREAK = "\0"  # a space within brackets, where a long line may be folded
_COMMA = f",{_BREAK}"
_RESERVED = ("np", "scipy", "n", "check", "len", "list", "float", "ValueError")
_CHECK = """def check(arrays, dtype, shapes):
    for array, shape in zip(arrays, shapes):
        if (array.dtype, array.shape) != (dtype, shape):
            raise ValueError(f"Derived for {dtype} {shape}, not {array.dtype} {array.shape}.")"""


class Writer:
    """The `source` of a module, and the `name` of the function in it."""

    def __init__(
        self,
        fn: Callable[..., Any],
        arguments: Arguments,
        trace: AnnotatedTracing,
        batch: Batch | None,
    ) -> None:
        self.arguments, self.batch = arguments, batch
        self.trace = batch.trace if batch else trace
        general = batch.general if batch else Generalization({0: trace.program})
        tidier = Tidier()
        self.program = _with_own_outputs(tidier.run(general.program))
        self.notes = self.trace.notes.after(general.replacement).after(tidier.replacement)
        self._refuse_opaque_steps()

        title = getattr(fn, "__name__", "")
        self.title = identifier(title) if title.isidentifier() else None  # a lambda has none
        self.namer = Namer(_RESERVED)
        self.name = self.namer.fresh(f"{self.title}_backprop" if self.title else "backprop")
        self.parameters = [self.namer.fresh(p) for p in _parameters(fn, len(arguments.template))]
        self.inputs: dict[Var, str] = {}
        self.source = self._module(general.captured)

    def _module(self, captured: dict[Var, Any]) -> str:
        # The inputs get their names as they are unpacked, so these parts come first.
        opening = [
            line
            for name, tree in zip(self.parameters, self.arguments.template, strict=True)
            for line in self._unpack(name, tree)
        ]
        opening += self._checks()
        constants = list(self._constants(captured))
        if remark := self._remark_on_captures(bool(constants)):
            constants = ["", *remark, *constants]
        lines = map(_folded, [*self._docstring(), *opening, *self._passes()])
        body = textwrap.indent("\n".join(lines), "    ")
        calls = (numpy_name(step.op) or "" for step in self.program.steps if step.op)
        uses_scipy = any(call.startswith("scipy.") for call in calls)
        blocks = [
            "\n".join(["import numpy as np", *["import scipy.special"] * uses_scipy, *constants]),
            f"def {self.name}({', '.join(self.parameters)}):\n{body}",
            _CHECK,
        ]
        return "\n\n\n".join(blocks) + "\n"

    def _refuse_opaque_steps(self) -> None:
        for step in self.program.steps:
            if step.op and step.kind == "foreign" and not numpy_name(step.op):
                raise DeriveError(
                    f"The forward function of {step.op.name} ({step.site}) "
                    "cannot be traced, so it cannot be written out. Write it with NumPy functions "
                    "that Tensors support."
                )

    def _docstring(self) -> list[str]:
        chosen = ", ".join(self.parameters[k] for k in np.atleast_1d(self.arguments.argnums))
        title = self.title or "the function"
        text = f'"""The value of {title} and its gradient with respect to {chosen}'
        if not self.batch:
            return _wrapped(f'{text}, for these shapes only."""')
        sizes = ", ".join(map(str, sorted(self.batch.checked)))
        scope = f"Checked for n = {sizes}; right for another n only if {title} treats it alike."
        return [*_wrapped(f"{text}."), "", *_wrapped(scope), '"""']

    def _unpack(self, name: str, tree: Tree) -> Iterator[str]:
        """Give each array in `tree` a variable, and check that the rest is as it was."""
        if isinstance(tree, Placeholder):
            self.inputs[self.program.inputs[tree.number]] = name
            if not self.arguments.arrays[tree.number].ndim:
                is_float = self.arguments.arrays[tree.number].dtype == np.float64
                yield f"{name} = np.asarray({name}{', float' * is_float})"
        elif not any(isinstance(leaf, Placeholder) for leaf in leaves(tree)):
            differs = f"{name} is not None" if tree is None else f"{name} != {literal(tree)}"
            yield from _raise_if(differs, f"Derived for {name} = {tree!r}.")
        else:
            parts = list(tree.items() if isinstance(tree, dict) else enumerate(tree))
            names = [self._part_name(name, key, part) for key, part in parts]
            targets = _COMMA.join(names) + "," * (len(names) == 1)
            if len(targets) > _WIDTH // 2:
                targets = f"({targets})"
            if isinstance(tree, dict):
                if not all(type(key) in (str, int) for key in tree):
                    raise DeriveError(f"The keys of {name} must be strings or whole numbers.")
                keys = literal(list(tree))
                yield from _raise_if(f"list({name}) != {keys}", f"Derived for the keys {keys}.")
            yield f"{targets} = {name}{'.values()' * isinstance(tree, dict)}"
            for part_name, (_, part) in zip(names, parts, strict=True):
                yield from self._unpack(part_name, part)

    def _part_name(self, whole: str, key: Any, part: Tree) -> str:
        wish = key if isinstance(key, str) else f"{whole}_{key}"
        if isinstance(part, Placeholder):
            wish = self.notes.names.get(self.program.inputs[part.number], wish)
        return self.namer.fresh(identifier(wish))

    def _checks(self) -> Iterator[str]:
        if batch := self.batch:
            yield f"n = len({self.inputs[self.program.inputs[batch.members[0]]]})"
            sizes = f"{batch.least} <= n <= {batch.most}" if batch.most else f"n >= {batch.least}"
            outside = f"not {sizes}" if batch.most else f"n < {batch.least}"
            yield from _raise_if(outside, f"Derived for {sizes}.")
        for dtype in dict.fromkeys(var.dtype for var in self.inputs):
            group = [var for var in self.inputs if var.dtype == dtype]
            names = _COMMA.join(self.inputs[var] for var in group)
            shapes = _COMMA.join(literal(var.shape) for var in group)
            yield f'check([{names}], "{dtype}",{_BREAK}[{shapes}])'

    def _remark_on_captures(self, has_constants: bool) -> list[str]:
        names = [
            f"{name} = {value}" if isinstance(value, int | float) else name
            for name, value in self.trace.outside.items()
            if not isinstance(value, ModuleType | FunctionType | type | Op | np.ufunc)
        ]
        if not names and not has_constants:
            return []
        remark = "What the function takes from outside is fixed as it was when this was derived"
        remark += f": {', '.join(names)}." if names else "."
        return [f"# {line}" for line in _wrapped(one_line(remark), width=_WIDTH - 2)]

    def _constants(self, captured: dict[Var, Any]) -> Iterator[str]:
        for var in filter(self.program.consumers().get, captured):
            held = (
                name for name, value in self.trace.arrays if np.array_equal(value, captured[var])
            )
            wish = next(held, "constant")
            if var.size > MOST_CAPTURED:
                raise DeriveError(
                    f"The function captures an array of shape {var.shape} ({wish}), and at most "
                    f"{MOST_CAPTURED:,} elements are written into source. Pass it as an argument."
                )
            self.inputs[var] = self.namer.fresh(identifier(wish))
            yield "\n    ".join(_wrapped(f"{self.inputs[var]} = {literal(captured[var])}"))

    def _passes(self) -> Iterator[str]:
        value, *gradients = self.program.outputs
        chosen = tuple(self.arguments.template[k] for k in np.atleast_1d(self.arguments.argnums))
        wanted = [self.program.inputs[leaf.number] for leaf in leaves(chosen)]
        forward = Program([], self.program.steps, [value]).pruned().steps
        in_forward = set(forward)
        backward = [step for step in self.program.steps if step not in in_forward]
        ordered = Program(self.program.inputs, forward + backward, self.program.outputs)
        naming = Naming(ordered, self.notes, self.inputs, wanted, in_forward, self.namer)
        listing = Listing(ordered, self.inputs, naming.deserving, naming.name_for)

        yield from ("", "# Forward")
        for line in listing.lines:
            if line.step in in_forward:
                yield from self._statement(line)
        yield from ("", "# Backward")
        cited = None
        for line in listing.lines:
            if line.step not in in_forward:
                site = line.step.site or cited
                if site and site != cited and site.text:
                    yield f"# line {site.line}: {one_line(site.text)}"
                cited = site
                yield line.text + self._gloss(line.step, listing)
        codes = iter(listing.code(gradient).text for gradient in gradients)
        result = _display(chosen[0] if np.ndim(self.arguments.argnums) == 0 else chosen, codes)
        yield f"return {listing.code(value).text}, {result}"

    def _statement(self, line: Line) -> list[str]:
        if line.step.kind != "assertion":
            return [line.text]
        problem = "Invalid labels or weights for the call"
        if line.step in self.notes.branches:
            problem = "Derived for the other side of the branch"
        return _raise_if(line.text, f"{problem} at {line.step.site}.")

    def _gloss(self, step: Var, listing: Listing) -> str:
        """A comment that puts `softmax(logits)` back where the line spells it out."""
        glosses: dict[Var, Code] = {}

        def glossed(var: Var) -> Code:
            if var is not step and (var in listing.names or var.op is None):
                return listing.code(var)
            name, arg = self.notes.calls.get(var, ("", None))
            if arg in listing.names and arg is not None:
                glosses[var] = Code(f"{identifier(name)}({listing.names[arg]})")
            return glosses.get(var) or express(var, glossed)

        text = "" if step.kind == "scatter_add" else glossed(step).text
        return f"  # {text}" if glosses else ""


def _with_own_outputs(program: Program) -> Program:
    """With a copy of each result that would share memory with an input or another result."""
    steps, outputs, spoken_for = list(program.steps), [], set(program.inputs)
    for output in program.outputs:
        base, is_stretched = output, False
        while base.kind in ("reshape", "transpose", "index", "broadcast_to") and base.args[0].shape:
            is_stretched |= base.kind == "broadcast_to"
            base = base.args[0]
        if base.constant is None and (is_stretched or base in spoken_for):
            output = Var(output.shape, output.dtype, OPS["copy"], (output,))
            steps.append(output)
        spoken_for.add(base)
        outputs.append(output)
    return Program(program.inputs, steps, outputs)


def _parameters(fn: Callable[..., Any], count: int) -> list[str]:
    try:
        known = inspect.signature(fn).parameters.values()
        names = [p.name for p in known if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    except (TypeError, ValueError):  # not every callable has a signature
        names = []
    return [names[k] if k < len(names) else f"x{k + 1}" for k in range(count)]


def _folded(line: str) -> str:
    first, *pieces = line.split(_BREAK)
    rows = [first]
    for piece in pieces:
        if len(rows[-1]) + len(piece) < _WIDTH - 4:
            rows[-1] += f" {piece}"
        else:
            rows.append(f"    {piece}")
    return "\n".join(rows)


def _raise_if(condition: str, message: str) -> list[str]:
    quoted = repr(message)
    if '"' not in message:
        quoted = f'"{quoted[1:-1]}"'
    return [f"if {condition}:", f"    raise ValueError({quoted})"]


def _display(tree: Tree, codes: Iterator[str]) -> str:
    """Source for a tree like `tree`, with the next of `codes` at each leaf."""
    if isinstance(tree, dict):
        entries = (f"{key!r}: {_display(part, codes)}" for key, part in tree.items())
        return f"{{{_COMMA.join(entries)}}}"
    if isinstance(tree, list | tuple):
        parts = _COMMA.join(_display(part, codes) for part in tree)
        return f"[{parts}]" if isinstance(tree, list) else f"({parts}{',' * (len(tree) == 1)})"
    return "None" if tree is None else next(codes)
