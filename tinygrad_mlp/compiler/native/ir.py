"""Just enough of LLVM's IR, as Python objects that write its text."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache
from hashlib import sha256
from itertools import chain, zip_longest
from typing import Any, TypeAlias, TypeVar

import numpy as np

from tinygrad_mlp.compiler.native.runtime import Kernel, on_to_next

BOOL = np.dtype(bool)
Index: TypeAlias = int | str  # a known number, or the name of an i64
Item = TypeVar("Item")


@cache
def element_type(dtype: np.dtype[Any]) -> str:
    if dtype.kind == "f":
        return "float" if dtype.itemsize == 4 else "double"
    return "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"


class Function:
    """A kernel under construction. Its arrays are at the pointers %p0, %p1, ...

    Lengths and long strides are read when it is called, so that one kernel serves many shapes.
    """

    def __init__(self) -> None:
        self.declarations: set[str] = set()
        self._lines: list[str] = []
        self._block = "entry"
        self._count = 0
        self._numbers: list[int] = []
        self._strides: dict[int, str] = {}

    def kernel(self, pointers: int) -> Kernel:
        numbers = len(self._numbers)
        lines = ["entry:"]
        for k in range(numbers + pointers):
            lines += [f"%at{k} = getelementptr i64, ptr %words, i64 {k}"]
            lines += [f"%w{k} = load i64, ptr %at{k}"]
        lines += [
            f"%p{k} = getelementptr i8, ptr %arena, i64 %w{numbers + k}" for k in range(pointers)
        ]
        body = "\n".join([*lines, *self._lines, on_to_next(numbers + pointers)])
        name = "kernel_" + sha256(body.encode()).hexdigest()[:32]
        text = f"define i64 @{name}(ptr %arena, ptr %words) nounwind {{\n{body}\n}}"
        return Kernel(name, text, frozenset(self.declarations), tuple(self._numbers))

    def number(self, value: Index) -> str:
        """`value`, as one of the words of each call."""
        if isinstance(value, str):
            return value
        self._numbers.append(value)
        return f"%w{len(self._numbers) - 1}"

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def let(self, instruction: str) -> str:
        name = f"%{self.fresh()}"
        self._lines.append(f"{name} = {instruction}")
        return name

    def fresh(self) -> str:
        self._count += 1
        return f"t{self._count}"

    def start_block(self, label: str, reached_by: str = "", first: str = "") -> None:
        self._lines.append(f"{reached_by}\n{label}:\n{first}")
        self._block = label

    @contextmanager
    def only_if(self, condition: str) -> Iterator[None]:
        then, after = self.fresh(), self.fresh()
        self.do(f"br i1 {condition}, label %{then}, label %{after}")
        self.start_block(then)
        yield
        self.do(f"br label %{after}")
        self.start_block(after)

    @contextmanager
    def loop(self, count: Index, carried: list[Vector] | None = None) -> Iterator[Index]:
        """Repeat the block `count` times, at least once. It may replace entries of `carried`."""
        if count == 1:
            yield 0
            return
        count, carried = self.number(count), [] if carried is None else carried
        before, head, after, index = self._block, self.fresh(), self.fresh(), f"%{self.fresh()}"
        self.do(f"br label %{head}")
        self.start_block(head)
        top, initial = len(self._lines), list(carried)
        carried[:] = entering = [value.named(f"%{self.fresh()}") for value in carried]
        yield index
        following = self.let(f"add nuw nsw i64 {index}, 1")
        self.do(
            f"br i1 {self.let(f'icmp eq i64 {following}, {count}')}, label %{after}, label %{head}"
        )
        self._lines[top:top] = [
            f"{index} = phi i64 [0, %{before}], [{following}, %{self._block}]",
            *(
                f"{now.name} = phi {now.type} [{old.name}, %{before}], [{new.name}, %{self._block}]"
                for now, old, new in zip(entering, initial, carried, strict=True)
            ),
        ]
        self.start_block(after)

    @contextmanager
    def nest(self, shape: Sequence[int], strides: Sequence[Sequence[int]]) -> Iterator[list[str]]:
        """Loop over `shape`, moving each of the kernel's pointers by its strides, in bytes."""
        pointers = [f"%p{k}" for k in range(len(strides))]
        with ExitStack() as loops:
            for axis, length in enumerate(shape):
                index = loops.enter_context(self.loop(length))
                pairs = zip(pointers, strides, strict=True)
                pointers = [self.leap(pointer, index, steps[axis]) for pointer, steps in pairs]
            yield pointers

    def side_by_side(self, write: Callable[[Item], Item], items: Iterable[Item]) -> list[Item]:
        """`map(write, items)`, with their instructions dealt out in turn, so that they overlap."""
        lines, streams, results = self._lines, [], []
        for item in items:
            self._lines = []
            results.append(write(item))
            streams.append(self._lines)
        self._lines = lines
        lines += filter(None, chain(*zip_longest(*streams)))
        return results

    def choose(self, number: Index, when: int, then: int, otherwise: int) -> Index:
        """`then if number == when else otherwise`."""
        if isinstance(number, int) or then == otherwise:
            return then if number == when else otherwise
        is_equal = self.let(f"icmp eq i64 {number}, {self.number(when)}")
        return self.let(f"select i1 {is_equal}, i64 {self.number(then)}, i64 {otherwise}")

    def smaller(self, one: Index, other: Index) -> str:
        is_less = self.let(f"icmp slt i64 {one}, {other}")
        return self.let(f"select i1 {is_less}, i64 {one}, i64 {other}")

    def index(self, start: int, number: Index, stride: int) -> Index:
        """`start + number * stride`."""
        if isinstance(number, int):
            return start + number * stride
        return self.let(f"add nsw i64 {self.let(f'mul nsw i64 {number}, {stride}')}, {start}")

    def advance(self, pointer: str, index: Index, stride: int) -> str:
        """`pointer`, moved on by `index` times `stride` bytes."""
        if index == 0 or stride == 0:
            return pointer
        if isinstance(index, int):
            return self.let(f"getelementptr i8, ptr {pointer}, i64 {index * stride}")
        distance = self.let(f"mul nsw i64 {index}, {stride}")
        return self.let(f"getelementptr i8, ptr {pointer}, i64 {distance}")

    def leap(self, pointer: str, index: Index, stride: int) -> str:
        """`advance`, with a loop's stride among the words of each call."""
        if isinstance(index, int) or abs(stride) <= 8:
            return self.advance(pointer, index, stride)
        if stride not in self._strides:
            self._strides[stride] = self.number(stride)
        distance = self.let(f"mul nsw i64 {index}, {self._strides[stride]}")
        return self.let(f"getelementptr i8, ptr {pointer}, i64 {distance}")

    def copy(self, source: str, to: str, size: Index) -> None:
        self.declarations.add("declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)")
        self.do(f"call void @llvm.memcpy.p0.p0.i64(ptr {to}, ptr {source}, i64 {size}, i1 false)")

    def prefetch(self, pointer: str) -> None:
        """A hint that this memory will be wanted soon. Any address is harmless."""
        self.declarations.add("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        self.do(f"call void @llvm.prefetch.p0(ptr {pointer}, i32 0, i32 2, i32 1)")

    def constant(self, number: Any, dtype: np.dtype[Any], lanes: int) -> Vector:
        is_negative = dtype.kind == "f" and math.copysign(1, number) < 0  # -0.0 == 0.0
        return Vector(self, _splat(number, is_negative, dtype, lanes), dtype, lanes)

    def load(self, pointer: str, dtype: np.dtype[Any], lanes: int, stride: int = 1) -> Vector:
        """`lanes` elements that lie `stride` elements apart."""
        if dtype == BOOL:
            return self.load(pointer, np.dtype(np.uint8), lanes, stride).compare("ne", 0)
        like, element = Vector(self, "poison", dtype, lanes), element_type(dtype)
        if stride == 1 or lanes == 1:
            return like.let(f"load {like.type}, ptr {pointer}, align 1")
        if stride == 0:
            return self.load(pointer, dtype, 1).pick([0] * lanes)
        for lane in range(lanes):
            place = self.advance(pointer, lane, stride * dtype.itemsize)
            number = self.let(f"load {element}, ptr {place}, align 1")
            like = like.let(f"insertelement {like}, {element} {number}, i32 {lane}")
        return like


@lru_cache(1024)
def _splat(number: Any, is_negative: bool, dtype: np.dtype[Any], lanes: int) -> str:
    """A vector of equal numbers, in the one short form that every version of LLVM reads."""
    if dtype.kind == "f":  # LLVM spells even a float as the bits of a double
        literal = "0x" + struct.pack(">d", float(dtype.type(number))).hex()
    else:
        literal = str(int(number))
    one = f"<1 x {element_type(dtype)}>"
    operands = f"{one} <{element_type(dtype)} {literal}>, {one} poison"
    return f"shufflevector ({operands}, <{lanes} x i32> zeroinitializer)"


@dataclass(slots=True)
class Vector:
    """Some lanes of one dtype, in a register. Arithmetic on it writes instructions."""

    function: Function
    name: str
    dtype: np.dtype[Any]
    lanes: int

    @property
    def type(self) -> str:
        return f"<{self.lanes} x {element_type(self.dtype)}>"

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def named(self, name: str) -> Vector:
        return Vector(self.function, name, self.dtype, self.lanes)

    def let(self, instruction: str, dtype: np.dtype[Any] | None = None) -> Vector:
        dtype = self.dtype if dtype is None else dtype
        return Vector(self.function, self.function.let(instruction), dtype, self.lanes)

    def like(self, other: Any) -> Vector:
        """`other` as a Vector like this one."""
        if isinstance(other, Vector):
            return other
        return self.function.constant(other, self.dtype, self.lanes)

    def store(self, pointer: str) -> None:
        stored = self.astype(np.dtype(np.uint8)) if self.dtype == BOOL else self
        self.function.do(f"store {stored}, ptr {pointer}, align 1")

    def binary(self, instruction: str, other: Any) -> Vector:
        return self.let(f"{instruction} {self}, {self.like(other).name}")

    def __add__(self, other: Any) -> Vector:
        return self.binary("fadd" if self.is_float else "add", other)

    def __sub__(self, other: Any) -> Vector:
        return self.binary("fsub" if self.is_float else "sub", other)

    def __mul__(self, other: Any) -> Vector:
        return self.binary("fmul" if self.is_float else "mul", other)

    def __truediv__(self, other: Any) -> Vector:
        return self.binary("fdiv", other)

    def __neg__(self) -> Vector:
        return self.let(f"fneg {self}") if self.is_float else self.like(0) - self

    def __abs__(self) -> Vector:
        return self.intrinsic("fabs")

    def __and__(self, other: Any) -> Vector:
        return self.binary("and", other)

    def __or__(self, other: Any) -> Vector:
        return self.binary("or", other)

    def __lshift__(self, other: Any) -> Vector:
        return self.binary("shl", other)

    def __rshift__(self, other: Any) -> Vector:
        return self.binary("ashr" if self.dtype.kind == "i" else "lshr", other)

    def __lt__(self, other: Any) -> Vector:
        return self.compare("lt", other)

    def __gt__(self, other: Any) -> Vector:
        return self.compare("gt", other)

    def compare(self, relation: str, other: Any, if_nan: bool = False) -> Vector:
        """`relation` is eq, ne, lt, le, gt or ge."""
        if self.is_float:
            test = f"fcmp {'u' if if_nan else 'o'}{relation}"
        else:
            sign = "" if relation in ("eq", "ne") else "s" if self.dtype.kind == "i" else "u"
            test = f"icmp {sign}{relation}"
        return self.let(f"{test} {self}, {self.like(other).name}", BOOL)

    def unless(self, condition: Vector, other: Any) -> Vector:
        """This value, but `other` in the lanes where `condition` holds."""
        return self.let(f"select {condition}, {self.like(other)}, {self}")

    def intrinsic(self, name: str, *others: Any) -> Vector:
        name = f"@llvm.{name}.v{self.lanes}f{8 * self.dtype.itemsize}"
        types = ", ".join([self.type] * (1 + len(others)))
        self.function.declarations.add(f"declare {self.type} {name}({types})")
        arguments = ", ".join(str(self.like(value)) for value in (self, *others))
        return self.let(f"call {self.type} {name}({arguments})")

    def times_plus(self, factor: Any, addend: Any) -> Vector:
        """One instruction with one rounding, where the processor has it."""
        return self.intrinsic("fmuladd", factor, addend)

    def astype(self, dtype: np.dtype[Any]) -> Vector:
        """Any conversion but float to integer, which is in rounding.py."""
        if dtype == self.dtype:
            return self
        if dtype == BOOL:
            return self.compare("ne", 0, if_nan=True)
        if self.dtype == BOOL and dtype.kind == "f":
            return self.function.constant(0, dtype, self.lanes).unless(self, 1)
        signed = self.dtype.kind == "i"
        if self.is_float:
            instruction = "fpext" if dtype.itemsize > self.dtype.itemsize else "fptrunc"
        elif dtype.kind == "f":
            instruction = "sitofp" if signed else "uitofp"
        elif self.dtype == BOOL or dtype.itemsize > self.dtype.itemsize:
            instruction = "sext" if signed else "zext"
        else:
            instruction = "trunc" if dtype.itemsize < self.dtype.itemsize else "bitcast"
        return self.convert(instruction, dtype)

    def view(self, kind: str) -> Vector:
        """The same bits, as floats ("f"), integers ("i") or unsigned integers ("u")."""
        return self.convert("bitcast", np.dtype(f"{kind}{self.dtype.itemsize}"))

    def convert(self, instruction: str, dtype: np.dtype[Any]) -> Vector:
        return self.let(f"{instruction} {self} to <{self.lanes} x {element_type(dtype)}>", dtype)

    def pick(self, lanes: Sequence[int], other: Vector | None = None) -> Vector:
        """The chosen lanes of this vector followed by `other`."""
        mask = ", ".join(f"i32 {lane}" for lane in lanes)
        second = other or self.named("poison")
        name = self.function.let(f"shufflevector {self}, {second}, <{len(lanes)} x i32> <{mask}>")
        return Vector(self.function, name, self.dtype, len(lanes))

    def scalar(self) -> str:
        return self.function.let(f"extractelement {self}, i32 0")
