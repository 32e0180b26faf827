"""Train a model on a data set."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

import numpy as np

from tinygrad_mlp.nn.data import require_exact
from tinygrad_mlp.nn.losses import LOSSES, softmax_cross_entropy
from tinygrad_mlp.nn.module import Module
from tinygrad_mlp.nn.random import RandomStream
from tinygrad_mlp.nn.schema import schema_after_fit
from tinygrad_mlp.nn.tuples import inputs_in, targets_in
from tinygrad_mlp.optim import Adam, Optimizer
from tinygrad_mlp.train.dataset import Rows, load_rows, split
from tinygrad_mlp.train.history import History
from tinygrad_mlp.train.loop import DivergenceError, Loop
from tinygrad_mlp.train.monitor import EarlyStopping, Scorer
from tinygrad_mlp.train.progress import Progress
from tinygrad_mlp.train.step import Loss, Step, check_arguments
from tinygrad_mlp.train.task import Task
from tinygrad_mlp.train.weights import WeightedLoss, Weighting

Callback = Callable[[History], Any]
# `Jitted` prices a call as generated NumPy code, but scoring that it does not compile runs eagerly.
_EAGER_SLOWDOWN = 10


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

    x, y: a table each, or tuples of them: `loss(model(*x), y)`. An x may be a sparse matrix.
    optimizer: Adam by default. Passing the same one again continues the same run.
    batch_size: rows per step, or None for all. The last batch of an epoch may be short.
    seed: fixes the shuffling, the validation split, and any Dropout that has no seed of its own.
    backend: "eager", "numpy", "native", or "auto" for native code wherever it is safe and pays.
    progress: whether to show a bar; by default, on long runs in a terminal or a notebook.
    validation_data: `(x, y)` or `(x, y, sample_weight)`, scored after each epoch; or else
    validation_fraction: the share of the rows to hold out for that.
    metrics: names ("accuracy", "binary_accuracy", "r2", "mae", "mse") or functions `(outputs, y)`.
    patience: stop after this many epochs in which `monitor` has not improved by `min_delta`, and
        with `restore_best`, go back to the best epoch, however the run ends. `monitor` names a
        curve: by default the validation loss, or else the loss. "-name" makes higher better.
    class_weight: "balanced", a dict or a list. `sample_weight` is a weight per row. Both count
        in the loss and in the metrics, as repeating those rows would.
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
    if monitor is not None and patience is None:
        raise ValueError("monitor chooses what early stopping watches. Pass patience as well.")
    run_seed = _run_seed(seed, optimizer)
    while isinstance(loss, partial) and isinstance(inner := loss.func, partial):
        loss = partial(inner.func, *inner.args, *loss.args, **inner.keywords | loss.keywords)

    with _in_training_mode(model), ExitStack() as undo:
        # If the data is refused, which the first epoch may yet do, everything is put back.
        undo.callback(setattr, model, "data_schema", model.data_schema)
        model.data_schema = schema_after_fit(model, inputs_in(x, model), targets_in(y, loss), loss)
        step = Step(model, loss, optimizer)
        task = Task(model, loss, _load(step, x, y, sample_weight))
        training, validation = _hold_out(step, task, validation_data, validation_fraction, run_seed)

        weighting = Weighting(task, class_weight, training)
        training = weighting.apply(training, step.dtype)
        validation = validation and weighting.apply(validation, step.dtype)
        if any(rows and rows.weights is not None for rows in (training, validation)):
            step = Step(model, WeightedLoss(weighting.loss), optimizer)
        scorer = Scorer(task, step.loss, weighting, metrics, training, validation)
        scorer.check()
        stopping = EarlyStopping(scorer, monitor, patience, min_delta) if patience else None
        history = History({name: [] for name in scorer.names})

        _seed_run(model, optimizer, run_seed, seed is not None, undo)
        size = int(min(batch_size or len(training.chosen), len(training.chosen)))
        bar = Progress(progress, epochs)
        loop = Loop(step, backend, training, size, run_seed if shuffle else None, history, bar)
        undo.callback(loop.checkpoint.restore)
        try:
            with closing(loop):
                _run(loop, scorer, stopping, callback, epochs)
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt):
                error.history = history  # type: ignore[attr-defined]
            is_refusal = isinstance(error, Exception) and not isinstance(error, DivergenceError)
            if history.loss or not is_refusal:
                undo.pop_all()
            raise
        finally:
            if stopping and stopping.best and restore_best:
                stopping.best.restore()
        undo.pop_all()
    return history


def _run(
    loop: Loop,
    scorer: Scorer,
    stopping: EarlyStopping | None,
    callback: Callback | None,
    epochs: int,
) -> None:
    history = loop.history
    is_watched = bool(len(history.curves) > 1 or stopping or callback)
    likely = 10 * stopping.patience if stopping else epochs
    # The loss of a full batch is that of the weights before the epoch's one step. A run of one
    # epoch keeps its step all the same, or a series of such runs would never move.
    is_full_batch = loop.batch_size == len(loop.rows.chosen)
    lags = stopping and stopping.curve == "loss" and is_full_batch and epochs > 1
    for before in loop.epochs(epochs, likely, one_at_a_time=is_watched):
        expected = _EAGER_SLOWDOWN * likely if history.backend == "native" else 0
        for name, score in scorer.scores(expected).items():
            history[name].append(score)
        is_over = stopping and stopping.should_stop(history, before if lags else loop.checkpoint)
        if callback:
            answer = callback(history)
            is_over = is_over or (isinstance(answer, bool | np.bool_) and bool(answer))
            loop.take_checkpoint()
        if is_over:
            history.stopped_early = len(history.loss) < epochs
            break


def _load(step: Step, x: Any, y: Any, weights: Any = None, *, prefix: str = "") -> Rows:
    schema = step.model.data_schema
    inputs = schema.match_inputs(inputs_in(x, step.model), f"{prefix}x")
    targets = schema.match_targets(targets_in(y, step.loss), f"{prefix}y")
    rows = load_rows(inputs, targets, weights, step.dtype, step.takes_floats, prefix)
    if not hasattr(y, "dtype") and getattr(step.loss, "func", step.loss) in LOSSES:
        require_exact(targets[0], step.dtype, f"{prefix}y")  # the loss may get them as floats
    return rows


def _hold_out(
    step: Step, task: Task, given: Any, fraction: float | None, seed: int
) -> tuple[Rows, Rows | None]:
    """The rows to train on, and those to validate with."""
    if given is None:
        return split(task.rows, fraction, seed, task.has_classes) if fraction else (task.rows, None)
    if fraction or not isinstance(given, tuple | list) or len(given) not in (2, 3):
        raise ValueError("Pass validation_data=(x, y) or a validation_fraction, and not both.")
    return task.rows, _load(step, *given, prefix="validation ")


def _seed_run(
    model: Module, optimizer: Optimizer, seed: int, seeds_dropout: bool, undo: ExitStack
) -> None:
    undo.callback(setattr, optimizer, "shuffle_seed", optimizer.shuffle_seed)
    optimizer.shuffle_seed = seed
    unseeded = [m for m in model.modules() if isinstance(m, RandomStream) and not m.seeded]
    for position, dropout in enumerate(unseeded if seeds_dropout else ()):
        undo.callback(setattr, dropout.counter, "data", dropout.counter.numpy())
        undo.callback(setattr, dropout, "seeded", False)
        dropout.reseed(np.random.default_rng([seed, 2, position]))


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
