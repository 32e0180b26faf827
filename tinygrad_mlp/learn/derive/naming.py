"""What to call each variable of derived code: `hidden` as the user did, and then `d_hidden`."""

from collections.abc import Container, Mapping, Sequence

from tinygrad_mlp.compiler.printer.names import Namer, identifier
from tinygrad_mlp.compiler.program import Program, Var
from tinygrad_mlp.learn.derive.tracing import Notes

_NOUNS = {
    "add": "total",
    "sum": "total",
    "subtract": "difference",
    "multiply": "product",
    "matmul": "product",
    "divide": "ratio",
    "max": "largest",
    "min": "smallest",
    "index": "picked",
    "astype": "converted",
    "where": "chosen",
}


class Naming:
    """`wanted` are the inputs whose gradients are the program's outputs, after its value."""

    def __init__(
        self,
        program: Program,
        notes: Notes,
        inputs: Mapping[Var, str],
        wanted: Sequence[Var],
        forward: Container[Var],
        namer: Namer,
    ) -> None:
        self._notes, self._namer = notes, namer
        self._consumers = program.consumers()
        value, *gradients = program.outputs
        # The user's names are handed out first, so that no temporary can take one.
        self._names = dict(inputs)
        for step in program.steps:
            if step in notes.names:
                self._names[step] = namer.fresh(notes.names[step])
        if value not in self._names:
            self._names[value] = namer.fresh("value")
        # An add passes its gradient on as it is, so one array may be the gradient of several.
        self._gradient_of: dict[Var, list[Var]] = {}
        for gradient, var in [*zip(gradients, wanted, strict=True), *notes.gradients]:
            if gradient not in forward:
                self._gradient_of.setdefault(gradient, []).append(var)
        self.deserving = set(self._names) | {
            gradient
            for gradient, variables in self._gradient_of.items()
            if any(var in self._names for var in variables)
            # That the gradient of a sum is all ones is not worth a line.
            and (gradient.kind != "broadcast_to" or gradient in gradients)
        }

    def name_for(self, var: Var) -> str:
        if var not in self._names:
            self._names[var] = self._namer.fresh(self._wish(var))
        return self._names[var]

    def _wish(self, var: Var) -> str:
        if var not in self._gradient_of:
            return self._description(var)
        variables = self._gradient_of[var]
        named = [self._names[v] for v in variables if v in self._names]
        return f"d_{named[0] if named else self._description(variables[0])}"

    def _description(self, var: Var) -> str:
        consumer = next(iter(self._consumers[var]), None)
        if var.kind == "exp":
            return "exps"
        if var in self._notes.hints:
            return self._notes.hints[var]
        is_activation = consumer and consumer.is_elementwise and len(consumer.sources) == 1
        if consumer in self._notes.names and is_activation and var.kind in ("add", "matmul"):
            return f"pre_{self._names[consumer]}"
        if var.kind == "add" and any(source.kind == "matmul" for source in var.sources):
            return "z"
        if var.dtype == bool:
            return "mask"
        return _NOUNS.get(var.kind) or identifier(var.op.name if var.op else "constant")
