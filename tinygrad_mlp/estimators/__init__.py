"""MLPs for scikit-learn's pipelines, searches and cross-validation: thin layers over `fit`."""

from tinygrad_mlp import extras

extras.require("sklearn", "tinygrad_mlp.estimators")

from tinygrad_mlp.estimators.classifier import MLPClassifier  # noqa: E402
from tinygrad_mlp.estimators.regressor import MLPRegressor  # noqa: E402

__all__ = ["MLPClassifier", "MLPRegressor"]
