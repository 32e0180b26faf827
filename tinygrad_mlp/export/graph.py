"""A Program as an ONNX graph. A value in the graph is known by its name."""

import ast
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from tinygrad_mlp.compiler.printer.generalize import ARANGE, EYE, SCALAR, TRI, Symbolic
from tinygrad_mlp.compiler.program import Var
from tinygrad_mlp.engine.dispatch import Array, Settings
from tinygrad_mlp.export.lowering import no_counterpart, operand_dtypes
from tinygrad_mlp.export.tracing import NamedProgram
from tinygrad_mlp.ops.indexing import Slot
from tinygrad_mlp.ops.reductions import axes_of

_OPSET, _IR_VERSION = 18, 8
_MOST_BYTES = 2**31 - 2**20  # a protobuf message ends at 2 GiB
_END = 2**63 - 1
_BOOL, _INT, _DOUBLE = np.dtype(bool), np.dtype(np.int64), np.dtype(np.float64)

_ARITHMETIC = {
    "add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "floor_divide": "Div",
    "remainder": "Mod", "power": "Pow", "matmul": "MatMul", "maximum": "Max", "minimum": "Min",
    "negative": "Neg", "absolute": "Abs", "sign": "Sign", "reciprocal": "Reciprocal",
    "floor": "Floor", "ceil": "Ceil", "rint": "Round", "sqrt": "Sqrt", "exp": "Exp", "log": "Log",
    "tanh": "Tanh", "sin": "Sin", "cos": "Cos", "arctan": "Atan", "invert": "BitwiseNot",
    "bitwise_and": "BitwiseAnd", "bitwise_or": "BitwiseOr", "bitwise_xor": "BitwiseXor",
}  # fmt: skip
_COMPARISONS = {
    "less": "Less", "less_equal": "LessOrEqual", "greater": "Greater",
    "greater_equal": "GreaterOrEqual", "equal": "Equal",
}  # fmt: skip
_LOGIC = {"logical_and": "And", "logical_or": "Or", "logical_xor": "Xor", "logical_not": "Not"}
_REDUCTIONS = {"sum": "ReduceSum", "max": "ReduceMax", "min": "ReduceMin"}
_POSITIONS = {"argmax": "ArgMax", "argmin": "ArgMin"}
_SIGNS = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Div: "Div", ast.Pow: "Pow"}


def serialized(program: NamedProgram, name: str, metadata: dict[str, str]) -> bytes:
    """The bytes of an ONNX file."""
    if sum(array.nbytes for _, array in program.weights.values()) > _MOST_BYTES:
        raise ValueError("An ONNX file holds at most 2 GiB of weights. Use tg.save, or float32.")
    writer = _Writer(program)
    inputs, outputs = ([*map(_declared, s.items())] for s in (program.inputs, program.outputs))
    model = helper.make_model(
        helper.make_graph(writer.nodes, name, inputs, outputs, writer.initializers),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="tinygrad_mlp",
    )
    helper.set_model_props(model, metadata)
    return bytes(model.SerializeToString())


def _declared(named: tuple[str, Var]) -> ValueInfoProto:
    name, var = named
    shape = [repr(n) if isinstance(n, Symbolic) else n for n in var.shape]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(var.dtype), shape)


class _Graph:
    """Nodes and constants under names of their own, and the dtype of each."""

    def __init__(self, inputs: dict[str, Var], reserved: Sequence[str]) -> None:
        self.nodes: list[NodeProto] = []
        self.initializers: list[TensorProto] = []
        self.dtypes = {name: var.dtype for name, var in inputs.items()}
        self._batch = next(iter(inputs))
        self._uses = Counter([*inputs, *reserved])
        self._known: dict[str, str] = {}

    def node(
        self, kind: str, *inputs: str, dtype: Any = None, label: str = "", **attributes: Any
    ) -> str:
        """Add a node, unless its like is there. Its dtype is by default its first input's."""
        if (key := repr((kind, inputs, attributes))) not in self._known:
            name = self._known[key] = self._named(label or kind, dtype or self.dtypes[inputs[0]])
            self.nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return self._known[key]

    def cast(self, value: str, dtype: np.dtype[Any]) -> str:
        if self.dtypes[value] == dtype:
            return value
        return self.node("Cast", value, dtype=dtype, to=helper.np_dtype_to_tensor_dtype(dtype))

    def stored(self, label: str, array: Array) -> str:
        name = self._named(label, array.dtype)
        self.initializers.append(numpy_helper.from_array(array, name))
        return name

    def numbers(self, numbers: Any, dtype: DTypeLike = _INT) -> str:
        """A number or a list of them, each of which may be a formula in the batch size."""
        if isinstance(numbers, Symbolic):
            formula = ast.parse(numbers.formula, mode="eval").body
            return self.cast(self._computed(formula), np.dtype(dtype))
        if np.iterable(numbers) and any(isinstance(number, Symbolic) for number in numbers):
            return self.stacked([self.numbers(number, dtype) for number in numbers])
        array = np.array(numbers).astype(dtype)
        if (key := repr((array.dtype, array.tolist()))) not in self._known:
            self._known[key] = self.stored("constant", array)
        return self._known[key]

    def stacked(self, values: Sequence[str]) -> str:
        """Arrays of one shape, side by side along a new last axis."""
        columns = [self.node("Unsqueeze", value, self.numbers([-1])) for value in values]
        return self.node("Concat", *columns, axis=-1)

    def _computed(self, formula: ast.expr) -> str:
        match formula:
            case ast.Name():
                shape = self.node("Shape", self._batch, dtype=_INT)
                return self.cast(self.node("Gather", shape, self.numbers(0)), _DOUBLE)
            case ast.BinOp(left, sign, right):
                return self.node(_SIGNS[type(sign)], self._computed(left), self._computed(right))
            case ast.UnaryOp(operand=operand):
                return self.node("Neg", self._computed(operand))
            case ast.Call(args=[operand]):  # float(n)
                return self._computed(operand)
        return self.numbers(ast.literal_eval(formula), _DOUBLE)

    def _named(self, label: str, dtype: np.dtype[Any]) -> str:
        self._uses[label] += 1
        name = label if self._uses[label] == 1 else f"{label} #{self._uses[label]}"
        self.dtypes[name] = dtype
        return name


class _Writer(_Graph):
    """The graph of one program."""

    def __init__(self, program: NamedProgram) -> None:
        if clashes := program.inputs.keys() & program.outputs.keys():
            raise ValueError(f"Rename the argument {clashes.pop()!r}: an output has that name.")
        super().__init__(program.inputs, [*program.outputs])
        self._weights = program.weights
        self._values = {var: name for name, var in program.inputs.items()}
        checks, verdicts = iter(program.checks), []
        for step in program.steps:
            if step.kind == "assertion":
                verdicts.append(self._check(step.args[0], next(checks)))
            else:
                self._values[step] = self.cast(self._step(step), step.dtype)
        for name, var in program.outputs.items():
            value = self._value(var, var.dtype)
            for zero in verdicts:  # a runtime skips whatever no output needs
                value = self._gated(value, zero)
            self.nodes.append(helper.make_node("Identity", [value], [name], name))

    def _check(self, condition: Var, owner: str) -> str:
        """ONNX has no assertion, but an index out of bounds is an error. If all is well, 0."""
        has_failed = self.cast(self.node("Not", self._value(condition, _BOOL)), _INT)
        label = f"the input failed a check in {owner}"
        return self.node("Gather", self.numbers([0]), has_failed, label=label)

    def _value(self, arg: Any, dtype: np.dtype[Any]) -> str:
        if not isinstance(arg, Var):
            return self.numbers(arg, dtype)
        if arg.constant is not None:
            return self.numbers(arg.constant, dtype)
        if arg not in self._values:
            self._values[arg] = self.stored(*self._weights[arg])
        return self.cast(self._values[arg], dtype)

    def _operands(self, step: Var) -> list[str]:
        """The arguments in dtypes for which ONNX Runtime has kernels: int64, float32 or float64."""
        operands = []
        for arg, dtype in zip(step.args, operand_dtypes(step), strict=True):
            if dtype == np.uint64:  # int64 has room for all the other integers
                raise no_counterpart(f"{step.kind} on uint64", step.site)
            wide = np.promote_types(dtype, np.float32) if dtype.kind == "f" else _INT
            operands.append(self._value(arg, wide))
        return operands

    def _step(self, step: Var) -> str:
        assert step.op is not None
        kind, first, dtype, settings = step.kind, step.args[0], step.dtype, step.settings
        if step.size == 0 or (kind in ("sum", "matmul", "scatter_add") and first.size == 0):
            return self.node("Expand", self.numbers(0, dtype), self.numbers(step.shape))
        if kind in _ARITHMETIC:
            operands = self._operands(step)
            if kind in ("floor", "ceil") and dtype.kind != "f":
                return operands[0]
            options: Settings = {"fmod": int(dtype.kind == "f")} if kind == "remainder" else {}
            return self.node(_ARITHMETIC[kind], *operands, **options)
        if kind in _COMPARISONS:
            return self.node(_COMPARISONS[kind], *self._operands(step), dtype=_BOOL)
        if kind in _LOGIC:
            return self.node(_LOGIC[kind], *(self._value(arg, _BOOL) for arg in step.args))
        if kind in _REDUCTIONS:
            axes = self.numbers(axes_of(first, settings["axis"]))
            options = {"keepdims": int(settings["keepdims"]), "noop_with_empty_axes": 1}
            return self.node(_REDUCTIONS[kind], *self._operands(step), axes, **options)
        if kind in _POSITIONS:
            options = {"axis": settings["axis"], "keepdims": int(settings["keepdims"])}
            return self.node(_POSITIONS[kind], *self._operands(step), dtype=_INT, **options)
        if step.op in (SCALAR, ARANGE, EYE, TRI):
            return self._pattern(step)
        match kind:
            case "copy" | "astype":
                return self._value(first, dtype)
            case "not_equal":
                return self.node("Not", self.node("Equal", *self._operands(step), dtype=_BOOL))
            case "where":
                _, yes, no = self._operands(step)
                mask = self._value(first, _BOOL)
                return self.node("Where", mask, yes, no, dtype=self.dtypes[yes])
            case "cumsum":
                return self.node("CumSum", *self._operands(step), self.numbers(settings["axis"]))
            case "argsort":
                return self._argsort(step)
            case "reshape":
                shape = self.numbers(step.shape)
                return self.node("Reshape", self._value(first, dtype), shape, allowzero=1)
            case "broadcast_to":
                return self.node("Expand", self._value(first, dtype), self.numbers(step.shape))
            case "transpose":
                return self._transpose(self._value(first, dtype), settings["axes"])
            case "concatenate":
                parts = (self._value(part, dtype) for part in step.args)
                return self.node("Concat", *parts, axis=settings["axis"])
            case "index":
                return self._index(step)
            case "scatter_add":
                values, places = self._operands(step)
                zero = self.numbers(0, self.dtypes[values])
                zeros = self.node("Expand", zero, self.numbers(step.shape))
                return self.node("ScatterElements", zeros, places, values, reduction="add")
        raise no_counterpart(f"the op {step.op.name}", step.site)

    def _transpose(self, x: str, axes: Sequence[int]) -> str:
        x = self.node("Transpose", x, perm=axes) if len(axes) > 1 else x
        # ONNX Runtime would fuse this into a product and, up to 1.24 at least, then find that it
        # has no float64 kernel for the two.
        return self._gated(x, self.numbers(0)) if self.dtypes[x] == _DOUBLE else x

    def _gated(self, value: str, zero: str) -> str:
        """The same value, by way of a lookup that a runtime cannot optimize away."""
        return self.node("Gather", self.node("Unsqueeze", value, self.numbers([0])), zero)

    def _index(self, step: Var) -> str:
        x, key = self._value(step.args[0], step.dtype), step.settings["key"]
        picks = [self._value(pick, _INT) for pick in step.args[1:]]
        if len(picks) > 1:
            return self.node("GatherND", x, self.stacked(picks))
        if picks:
            return self.node("Gather", x, *picks, axis=key.index(Slot.ARRAY))
        bounds = []
        for axis, part in enumerate(key):
            start, stop = (0, _END) if (part.step or 1) > 0 else (-1, -_END)
            start = start if part.start is None else part.start
            bounds.append((start, stop if part.stop is None else part.stop, axis, part.step or 1))
        return self.node("Slice", x, *map(self.numbers, zip(*bounds, strict=True)))

    def _argsort(self, step: Var) -> str:
        axis = step.settings["axis"]
        inputs = [*self._operands(step), self.numbers([step.shape[axis]])]
        outputs = [self._named("sorted", self.dtypes[inputs[0]]), self._named("order", _INT)]
        self.nodes.append(helper.make_node("TopK", inputs, outputs, axis=axis, largest=0))
        return outputs[1]

    def _pattern(self, step: Var) -> str:
        """What `Generalization` has put in the place of a constant that grows with the batch."""
        if step.op is SCALAR:
            return self.numbers(step.args[0], step.dtype)
        run = self.node("Range", *map(self.numbers, (0, step.args[0], 1)))
        if step.op is ARANGE:
            return run
        relation = "Equal" if step.op is EYE else "GreaterOrEqual"
        return self.node(relation, self.stacked([run]), run, dtype=_BOOL)
