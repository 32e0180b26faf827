import sys

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.contour import ContourSet
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LogisticRegression

import tinygrad_mlp as tg
from tinygrad_mlp import plot

matplotlib.use("Agg")
X, Y = tg.datasets.moons(40)


@pytest.fixture
def ax():
    axes = Figure().add_subplot()
    yield axes
    axes.figure.draw_without_rendering()


def linear(weight, bias):
    layer = tg.Dense(*np.shape(weight))
    layer.load_state_dict({"weight": weight, "bias": bias})
    return layer


def border(ax):
    contours = [drawn for drawn in ax.collections if isinstance(drawn, ContourSet)]
    return np.concatenate([path.vertices for contour in contours for path in contour.get_paths()])


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_curves_are_drawn_from_epoch_one_with_the_best_marked(ax):
    history = tg.History({"loss": [3, 2, 1], "r2": [0, 0.5, 0.7], "val_r2": [0, 0.6, 0.4]})
    history.best_epoch = 1
    assert plot.curves(history, "r2", ax=ax) is ax
    training, validation, best = ax.lines
    assert_array_equal(training.get_xydata(), [[1, 0], [2, 0.5], [3, 0.7]])
    assert_array_equal(validation.get_ydata(), [0, 0.6, 0.4])
    assert_array_equal(best.get_xdata(), [2, 2])
    assert legend(ax) == ["training", "validation", "best epoch, 2"]


@pytest.mark.parametrize(
    ("loss", "scale"),
    [([1, 0.01], "log"), ([1, 0.5], "linear"), ([1, 0], "linear"), ([-1], "linear")],
)
def test_only_a_positive_loss_with_a_wide_range_gets_a_log_scale(ax, loss, scale):
    assert plot.curves(tg.History({"loss": loss}), ax=ax).get_yscale() == scale


@pytest.mark.parametrize(
    "model", [linear([[0, 1], [0, 2]], [0, -1]), linear([[1], [2]], [-1])], ids=["softmax", "logit"]
)
def test_the_border_and_the_colours_are_where_the_model_puts_them(ax, model):
    assert plot.decision_boundary(model, X, Y, ax=ax) is ax
    assert_allclose(border(ax) @ [1, 2], 1, atol=1e-4)
    (image,), (first, second) = ax.images, ax.collections[-2:]
    assert image.origin == "lower"
    assert_array_equal(second.get_offsets(), X[Y == 1])
    assert_allclose(image.get_array()[0, 0, :3], first.get_facecolor()[0, :3])
    assert_allclose(image.get_array()[-1, -1, :3], second.get_facecolor()[0, :3])


def test_a_lone_output_that_is_a_probability_turns_at_a_half(ax):
    plot.decision_boundary(tg.Sequential(linear([[1], [2]], [-1]), "sigmoid"), X, Y, ax=ax)
    fitted = linear([[1], [2]], [-0.5])
    tg.fit(fitted, X, Y, tg.mse, tg.SGD(fitted.parameters(), 0), epochs=1)
    plot.decision_boundary(fitted, X, Y, ax=ax)
    assert len([drawn for drawn in ax.collections if isinstance(drawn, ContourSet)]) == 4
    assert_allclose(border(ax) @ [1, 2], 1, atol=1e-4)


def test_a_frames_columns_go_by_name_and_its_index_must_agree(ax):
    table, model = pd.DataFrame(X, columns=["age", "size"]), linear([[0, 1], [0, 2]], [0, -1])
    tg.fit(model, table, Y, optimizer=tg.SGD(model.parameters(), 0), epochs=1)
    plot.decision_boundary(model, table[["size", "age"]], Y, resolution=30, ax=ax)
    assert_allclose(border(ax) @ [2, 1], 1, atol=1e-2)
    with pytest.raises(ValueError, match="different orders"):
        plot.decision_boundary(model, table, pd.Series(Y)[::-1], ax=ax)


def test_a_slice_holds_the_other_columns_at_their_medians(ax):
    x = np.column_stack([X[:, 1], np.arange(40) ** 2, X[:, 0]])
    model = linear([[2], [0.001], [1]], [-1])
    plot.decision_boundary(model, x, Y, features=(2, 0), ax=ax)
    assert_allclose(border(ax) @ [1, 2], 1 - 0.001 * (19**2 + 20**2) / 2, atol=1e-4)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("feature 2", "feature 0")


@pytest.mark.filterwarnings("error")
def test_an_estimator_on_a_data_frame_with_named_classes(ax):
    table, names = pd.DataFrame(X, columns=["age", "size"]), np.array(["up", "down"])[Y]
    model = LogisticRegression(solver="newton-cholesky").fit(table, names)
    plot.decision_boundary(model, table, names, resolution=30, ax=ax)
    assert_allclose(border(ax) @ model.coef_[0], -model.intercept_[0], atol=1e-2)
    assert (ax.get_xlabel(), legend(ax)) == ("age", ["down", "up"])


@pytest.mark.filterwarnings("error")
def test_many_classes_a_single_point_and_no_border(ax):
    plot.decision_boundary(linear(np.zeros((2, 12)), np.arange(12)), [[1, 1]], [3], ax=ax)
    assert len({tuple(dots.get_facecolor()[0]) for dots in ax.collections}) == 12


def test_gradient_sizes_by_layer(ax):
    model = tg.Sequential(*(tg.Dense(1, 1) for _ in range(5)))
    for layer, grads in zip(model, [(1, 7), (0, 0), (1e200, 1e200), (np.nan, 1)], strict=False):
        layer.weight.grad, layer.bias.grad = [[grads[0]]], [grads[1]]
    assert plot.gradient_sizes(model, label="mine", ax=ax) is ax
    assert_allclose(ax.lines[0].get_ydata(), [5, np.nan, 1e200, np.nan, np.nan])
    assert [(t.get_position()[0], t.get_text()) for t in ax.texts] == [(1, "0"), (3, "nan")]
    assert [tick.get_text() for tick in ax.get_xticklabels()] == ["0", "1", "2", "3", "4"]
    assert legend(ax) == ["mine"]


def test_a_frozen_layer_leaves_a_gap_and_the_others_stay_in_place(ax):
    model = tg.MLP([2, 4, 4, 2], seed=0)
    tg.softmax_cross_entropy(model(X), Y).backward()
    plot.gradient_sizes(model, ax=ax)
    model[0].requires_grad_(False)
    plot.gradient_sizes(model, ax=ax)
    whole, frozen = (line.get_ydata() for line in ax.lines)
    assert_array_equal(frozen, [np.nan, *whole[1:]])
    assert not ax.texts


def test_curves_of_something_else_say_where_the_history_is():
    with pytest.raises(TypeError, match="history_, not a list"):
        plot.curves([0.5, 0.4])


def test_a_shallower_model_does_not_crop_a_deeper_one(ax):
    for depth in (30, 2):
        model = tg.MLP([2] * (depth + 1), seed=0)
        tg.softmax_cross_entropy(model(X), Y).backward()
        plot.gradient_sizes(model, ax=ax)
    assert ax.get_xlim()[1] > 29


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda m: plot.curves(tg.History({"loss": [1]}), "r2"), r"no 'r2', only \['loss'\]"),
        (lambda m: plot.gradient_sizes(m), "backward"),
        (lambda m: plot.decision_boundary(m, X, Y[:5]), "one label for each row"),
        (lambda m: plot.decision_boundary(m, X, Y + 1), "the label 2"),
        (lambda m: plot.decision_boundary(m, X * np.nan, Y), "NaN at row 0"),
        (lambda m: plot.decision_boundary(m, np.tile(X, 2), Y), "x has 4.*features="),
        (lambda m: plot.decision_boundary(m, X, Y, features=(1, 1)), "two different"),
        (lambda m: plot.decision_boundary(m, X, Y, resolution=1), "resolution"),
    ],
)
def test_bad_input_is_refused_before_a_figure_is_opened(draw, message):
    figures = pyplot.get_fignums()
    with pytest.raises(ValueError, match=message):
        draw(tg.MLP([2, 2]))
    assert pyplot.get_fignums() == figures


def test_each_call_without_axes_gets_a_new_figure():
    first, second = (plot.curves(tg.History({"loss": [1]})).figure for _ in range(2))
    assert first is not second
    pyplot.close("all")


def test_without_matplotlib_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[plot\]"'):
        plot.curves(tg.History({"loss": [1]}))
