"""The estimators' parameters: their defaults, and the values that each may take."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from typing import Any, ClassVar, NamedTuple

import numpy as np

from tinygrad_mlp.nn.layers import Activation
from tinygrad_mlp.ops.activations import ACTIVATIONS
from tinygrad_mlp.train.step import BACKENDS


class Rule(NamedTuple):
    allows: Callable[[Any], Any]
    wording: str

    def __or__(self, other: "Rule") -> "Rule":
        return Rule(
            lambda value: self.allows(value) or other.allows(value),
            f"{self.wording}, or {other.wording}",
        )


def one_of(choices: Iterable[Any]) -> Rule:
    listed = list(choices)
    return Rule(lambda v: isinstance(v, str | float | None) and v in listed, f"one of {listed}")


FUNCTION = Rule(callable, "a function")
FLAG = Rule(lambda v: isinstance(v, bool | np.bool_), "True or False")
_COUNT = Rule(lambda v: isinstance(v, Integral) and int(v) >= 1, "a whole number, at least 1")
_AMOUNT = Rule(lambda v: isinstance(v, Real) and 0 <= float(v) < math.inf, "finite, and at least 0")
_POSITIVE = Rule(lambda v: _AMOUNT.allows(v) and v > 0, "finite, and above 0")
_SHARE = Rule(lambda v: _AMOUNT.allows(v) and v < 1, "at least 0 and below 1")


# scikit-learn wants an __init__ that only stores its arguments, which is what a dataclass writes.
@dataclass(repr=False, eq=False)
class Settings:
    """What `MLPClassifier` and `MLPRegressor` both take. The former describes them."""

    hidden_layer_sizes: int | Sequence[int] = (100,)
    activation: Activation = "relu"
    _: KW_ONLY
    solver: str = "adam"
    alpha: float = 0.0
    dropout: float = 0.0
    weight_decay: float = 0.1
    learning_rate_init: float = 0.005
    learning_rate: str = "constant"
    power_t: float = 0.5
    momentum: float = 0.9
    nesterovs_momentum: bool = True
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-8
    batch_size: int | str | None = "auto"
    max_iter: int = 200
    max_fun: int = 15000
    tol: float = 1e-3
    n_iter_no_change: float = 10
    early_stopping: bool = False
    validation_fraction: float = 0.1
    shuffle: bool = True
    random_state: int | np.random.RandomState | None = None
    warm_start: bool = False
    verbose: bool | int = False
    backend: str = "auto"

    _rules: ClassVar[dict[str, Rule]] = {
        "hidden_layer_sizes": _COUNT | Rule(np.iterable, "a list of them"),
        "activation": one_of([*ACTIVATIONS, "identity", "logistic"]) | FUNCTION,
        "solver": one_of(["adam", "sgd", "lbfgs"]),
        "learning_rate": one_of(["constant", "invscaling", "adaptive"]),
        "momentum": Rule(lambda v: _AMOUNT.allows(v) and v <= 1, "from 0 to 1"),
        "batch_size": _COUNT | one_of(["auto", None]),
        "n_iter_no_change": _COUNT | one_of([math.inf]),
        "verbose": FLAG | Rule(lambda v: isinstance(v, Integral), "a whole number"),
        "backend": one_of(BACKENDS),
        **dict.fromkeys(["alpha", "weight_decay", "power_t", "tol"], _AMOUNT),
        **dict.fromkeys(["dropout", "beta_1", "beta_2", "validation_fraction"], _SHARE),
        **dict.fromkeys(["learning_rate_init", "epsilon"], _POSITIVE),
        **dict.fromkeys(["max_iter", "max_fun"], _COUNT),
        **dict.fromkeys(["nesterovs_momentum", "early_stopping", "shuffle", "warm_start"], FLAG),
    }

    def _check_settings(self) -> None:
        for name, rule in self._rules.items():
            if not rule.allows(value := getattr(self, name)):
                raise ValueError(
                    f"The {name!r} parameter of {type(self).__name__} must be {rule.wording}; "
                    f"not {value!r}."
                )
        if self.early_stopping and not self.validation_fraction:
            raise ValueError("early_stopping needs a validation_fraction above 0.")
