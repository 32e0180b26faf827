"""Functions of the C library, called for one lane after another."""

from tinygrad_mlp.compiler.native.ir import Vector, element_type

# By the name of NumPy's ufunc.
FUNCTIONS = {
    "power": "pow",
    "arctan2": "atan2",
    "arcsin": "asin",
    "arccos": "acos",
    "arcsinh": "asinh",
    "arccosh": "acosh",
    "arctanh": "atanh",
    "cbrt": "cbrt",
    "exp2": "exp2",
    "erf": "erf",
    "erfc": "erfc",
}


def call(name: str, *args: Vector) -> Vector:
    return args[0].let(_call(name, args))


def where_rare(is_rare: Vector, name: str, x: Vector, usual: Vector) -> Vector:
    """`usual`, but the C library's answer in the rare lanes. It is asked only if there are any.

    The branch is written as one piece, so that `side_by_side` keeps it whole.
    """
    f, bits = x.function, f"i{x.lanes}"
    is_any = f.let(f"icmp ne {bits} {f.let(f'bitcast {is_rare} to {bits}')}, 0")
    before, rare, after, exact, mixed, result = (f.fresh() for _ in range(6))
    f.start_block(
        after,
        reached_by=f"""br label %{before}
        {before}:
        br i1 {is_any}, label %{rare}, label %{after}, !prof !{{!"branch_weights", i32 1, i32 999}}
        {rare}:
        %{exact} = {_call(name, (x,))}
        %{mixed} = select {is_rare}, {x.type} %{exact}, {usual}
        br label %{after}""",
        first=f"%{result} = phi {x.type} [{usual.name}, %{before}], [%{mixed}, %{rare}]",
    )
    return x.named(f"%{result}")


def _call(name: str, args: tuple[Vector, ...]) -> str:
    """Define, once in a module, a function that takes whole vectors; and call that."""
    x = args[0]
    scalar, symbol = element_type(x.dtype), name + "f" * (x.dtype.itemsize == 4)
    lines, so_far = [], "poison"
    for lane in range(x.lanes):
        numbers = [f"{scalar} %x{k}.{lane}" for k in range(len(args))]
        for k in range(len(args)):
            lines.append(f"%x{k}.{lane} = extractelement {x.type} %x{k}, i32 {lane}")
        lines.append(f"%y{lane} = call {scalar} @{symbol}({', '.join(numbers)})")
        lines.append(f"%v{lane} = insertelement {x.type} {so_far}, {scalar} %y{lane}, i32 {lane}")
        so_far = f"%v{lane}"
    function = f"{x.type} @{symbol}.{x.lanes}"
    parameters = ", ".join(f"{x.type} %x{k}" for k in range(len(args)))
    body = "\n".join([*lines, f"ret {x.type} {so_far}"])
    x.function.declarations |= {
        f"declare {scalar} @{symbol}({', '.join([scalar] * len(args))})",
        f"define internal {function}({parameters}) nounwind {{\n{body}\n}}",
    }
    return f"call {function}({', '.join(map(str, args))})"
