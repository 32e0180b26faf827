"""A Program as NumPy source for people to read. (numpy_source.py writes it for speed.) In order:

generalize.py   spell out constants such as `np.arange(n)`; join traces at several batch sizes
tidy.py         rewrite the steps as people write them
listing.py      decide which steps get a line and a name (names.py)
expressions.py  write one step
"""

from collections.abc import Sequence
from typing import NamedTuple

from tinygrad_mlp.compiler.printer.generalize import Generalization
from tinygrad_mlp.compiler.printer.listing import Listing
from tinygrad_mlp.compiler.printer.names import Namer
from tinygrad_mlp.compiler.printer.tidy import Tidier
from tinygrad_mlp.compiler.program import Program, Var


class Formula(NamedTuple):
    lines: list[str]
    reads: list[Var]  # the arrays that it mentions


def formula(program: Program, names: Sequence[str], target: str, operator: str = "=") -> Formula:
    """Lines that assign a program's one output to `target`, given the `names` of its inputs."""
    general = Generalization({0: program})
    tidy = Tidier().run(general.program)
    namer, (result,) = Namer([target, *names]), tidy.outputs
    labels = [*names, *(namer.fresh("constant") for _ in general.captured)]

    def name_for(var: Var) -> str:
        return target if var is result and operator == "=" else namer.fresh("part")

    listing = Listing(tidy, dict(zip(tidy.inputs, labels, strict=True)), (), name_for)
    lines = [line.text for line in listing.lines if line.step.kind != "assertion"]
    if listing.names.get(result) != target:
        lines.append(f"{target} {operator} {listing.code(result).text}")
    used = {result, *tidy.consumers()}
    return Formula(lines, [var for var in program.inputs if general.replacement[var] in used])
