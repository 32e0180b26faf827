"""Train a model on a data set."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import numpy as np

from tinygrad_mlp.nn.layers import Dropout
from tinygrad_mlp.nn.losses import softmax_cross_entropy
from tinygrad_mlp.nn.module import Module
from tinygrad_mlp.optim import Adam, Optimizer
from tinygrad_mlp.train import dataset
from tinygrad_mlp.train.history import History
from tinygrad_mlp.train.loop import DivergenceError, Loop
from tinygrad_mlp.train.metrics import named_metrics
from tinygrad_mlp.train.monitor import Callback, EarlyStopping, Scorer
from tinygrad_mlp.train.progress import Progress
from tinygrad_mlp.train.step import Loss, Step, check_arguments


def fit(
    model: Module,
    x: Any,
    y: Any,
    loss: Loss = softmax_cross_entropy,
    optimizer: Optimizer | None = None,
    epochs: int = 100,
    batch_size: int | None = 32,
    shuffle: bool = True,
    seed: int | None = None,
    backend: str = "auto",
    progress: bool | None = None,
    *,
    validation_data: tuple[Any, ...] | None = None,
    validation_fraction: float | None = None,
    metrics: Any = (),
    patience: int | None = None,
    min_delta: float = 0.0,
    monitor: str | None = None,
    restore_best: bool = True,
    class_weight: Any = None,
    sample_weight: Any = None,
    callback: Callback | None = None,
) -> History:
    """Train `model` so that `loss(model(x), y)` falls, and return the History.

    optimizer: Adam by default. Passing the same one again continues the same run.
    batch_size: rows per step, or None for all. The last batch of an epoch may be short.
    seed: fixes the shuffling, the validation split, and any Dropout that has no seed of its own.
    backend: "eager", "numpy", "native", or "auto" for whichever will finish first.
    progress: whether to show a bar; by default, on long runs in a terminal or a notebook.
    validation_data: `(x, y)` or `(x, y, sample_weight)`, scored after each epoch; or else
    validation_fraction: the share of the rows to hold out for that.
    metrics: names ("accuracy", "binary_accuracy", "r2", "mae", "mse") or functions `(outputs, y)`.
    patience: stop after this many epochs in which `monitor` has not improved by `min_delta`, and
        with `restore_best`, go back to the best epoch. `monitor` names a curve: by default the
        validation loss, or failing that the loss. "-name" makes higher better for your own metric.
    class_weight: "balanced", a dict or a list. `sample_weight` is a weight per row.
    callback: called with the History after each epoch. Returning True stops training.

    >>> x, y = tg.datasets.iris()
    >>> model = tg.MLP([4, 16, 3], seed=0)
    >>> history = tg.fit(model, x, y, epochs=200, seed=0)
    >>> float(np.mean(model.predict(x) == y)) > 0.95
    True
    """
    if not isinstance(model, Module):
        raise TypeError(f"model must be a Module such as tg.MLP([4, 8, 3]), not {model!r}.")
    optimizer = Adam(model.parameters()) if optimizer is None else optimizer
    check_arguments(model, loss, optimizer, backend)
    _check_whole("epochs", epochs, 0)
    for name, number, least in (
        ("batch_size", batch_size, 1),
        ("patience", patience, 1),
        ("seed", seed, 0),
    ):
        if number is not None:
            _check_whole(name, number, least)
    run_seed = _run_seed(seed, optimizer)

    with _in_training_mode(model):
        step = Step(model, loss, optimizer, backend)
        training, validation = _prepare_rows(
            step,
            (x, y, sample_weight),
            validation_data,
            validation_fraction,
            class_weight,
            run_seed,
        )
        if any(rows and len(rows.tables) > 2 for rows in (training, validation)):
            loss = dataset.WeightedLoss(loss)
            step = Step(model, loss, optimizer, backend)
        scorer = Scorer(model, loss, named_metrics(metrics), training, validation)
        if monitor is not None and patience is None:
            raise ValueError("monitor chooses what early stopping watches. Pass patience as well.")
        stopping = EarlyStopping(scorer.names, monitor, patience, min_delta) if patience else None
        history = History({name: [] for name in scorer.names})
        size = min(batch_size or len(training.chosen), len(training.chosen))
        bar = Progress(progress, epochs)
        loop = Loop(step, training, int(size), run_seed if shuffle else None, history, bar)
        with closing(loop):
            _run(loop, scorer, stopping, callback, epochs, seed, run_seed)
            if stopping and stopping.best and restore_best:
                stopping.best.restore()
    return history


def _run(
    loop: Loop,
    scorer: Scorer,
    stopping: EarlyStopping | None,
    callback: Callback | None,
    epochs: int,
    seed: int | None,
    run_seed: int,
) -> None:
    history, optimizer = loop.history, loop.step.optimizer
    untouched, earlier_seed = loop.checkpoint, optimizer.shuffle_seed
    unseeded = [m for m in scorer.model.modules() if isinstance(m, Dropout) and not m.seeded]
    optimizer.shuffle_seed = run_seed
    for position, dropout in enumerate(unseeded if seed is not None else ()):
        dropout.reseed(np.random.default_rng([run_seed, 2, position]))
    is_watched = bool(len(history.curves) > 1 or stopping or callback)
    data_is_good = False  # known once an epoch has been through all of it
    likely = 3 * stopping.patience if stopping else epochs
    try:
        for _ in loop.epochs(epochs, likely, one_at_a_time=is_watched):
            scorer.score(history)
            data_is_good = True
            is_stale = stopping is not None and stopping.should_stop(history, loop.checkpoint)
            answer = callback(history) if callback else None
            if is_stale or (isinstance(answer, bool | np.bool_) and answer):
                history.stopped_early = len(history.loss) < epochs
                break
    except Exception as error:
        if not data_is_good and not isinstance(error, DivergenceError):
            untouched.restore()
            optimizer.shuffle_seed = earlier_seed
            for dropout in unseeded:
                dropout.seeded = False
        raise


def _prepare_rows(
    step: Step,
    given: tuple[Any, Any, Any],
    validation_data: Any,
    fraction: float | None,
    class_weight: Any,
    seed: int,
) -> tuple[dataset.Rows, dataset.Rows | None]:
    dtype, is_pure = step.dtype, step.watch.is_pure
    training, validation = dataset.load_rows(*given, dtype, is_pure), None
    if validation_data is not None:
        if (
            fraction
            or not isinstance(validation_data, tuple | list)
            or len(validation_data) not in (2, 3)
        ):
            raise ValueError("Pass validation_data=(x, y) or a validation_fraction, and not both.")
        x, y, weights = (*validation_data, None)[:3]
        validation = dataset.load_rows(x, y, weights, dtype, is_pure, "validation ")
    elif fraction:
        training, validation = dataset.split(training, fraction, seed)
    per_class = None
    if class_weight is not None:
        outputs = step.model.predict_raw(training.tables[0][:1]).size
        per_class = dataset.weights_of_classes(class_weight, training, max(outputs, 2))
    training = dataset.weighted(training, per_class, dtype)
    return training, validation and dataset.weighted(validation, per_class, dtype)


def _run_seed(seed: int | None, optimizer: Optimizer) -> int:
    if seed is None and optimizer.shuffle_seed is None:
        return int(np.random.default_rng().integers(2**63))
    return int(optimizer.shuffle_seed if seed is None else seed)  # type: ignore[arg-type]


@contextmanager
def _in_training_mode(model: Module) -> Iterator[None]:
    """A model left in evaluation mode trains as usual. Parts that were singled out stay so."""
    modes = [] if model.training else [(module, module.training) for module in model.modules()]
    for module, _ in modes:
        module.training = True
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


def _check_whole(name: str, number: Any, least: int) -> None:
    if not isinstance(number, int | np.integer) or number < least:
        raise ValueError(f"{name} must be a whole number, at least {least}, not {number!r}.")
