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
from tinygrad_mlp.engine.dispatch import Array


class Tidied(NamedTuple):
    program: Program
    captured: list[Array]  # constants that follow no pattern, and have become the last inputs
    replacement: dict[Var, Var]  # what became of each step


def tidied(program: Program) -> Tidied:
    """One trace, rewritten as people would write it."""
    general, tidier = Generalization({0: program}), Tidier()
    tidy = tidier.run(general.program)
    replacement = {step: tidier.replacement[general.replacement[step]] for step in program.steps}
    return Tidied(tidy, list(general.captured.values()), replacement)


def formula(program: Program, names: Sequence[str], target: str) -> list[str]:
    """Lines that assign a program's one output to `target`, given the `names` of its inputs."""
    tidy, captured, _ = tidied(program)
    namer, (result,) = Namer([target, *names]), tidy.outputs
    labels = [*names, *(namer.fresh("constant") for _ in captured)]

    def name_for(var: Var) -> str:
        return target if var is result else namer.fresh("part")

    listing = Listing(tidy, dict(zip(tidy.inputs, labels, strict=True)), (), name_for)
    return listing.ending_in(result, target)
