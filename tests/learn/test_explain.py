"""The recording, its formulas, the table, the DOT file and the layout."""

import re

import numpy as np
import pytest
import scipy.special
from hypothesis import given
from hypothesis import strategies as st
from op_table import CASES
from reference import initial_weights, network_a, one_hot, softmax

import tinygrad_mlp as tg
from tinygrad_mlp.learn import GraphTooLargeError
from tinygrad_mlp.learn.explain.naming import Names
from tinygrad_mlp.learn.explain.page import MOST_BYTES
from tinygrad_mlp.learn.explain.page.layout import lay_out
from tinygrad_mlp.learn.explain.recording import MOST_EDGES, Recording
from tinygrad_mlp.learn.explain.steps import Story


def leaf(values, name=None):
    return tg.Tensor(values, requires_grad=True, name=name)


def formulas(walk):
    header, *rows = str(walk).splitlines()
    return [row[header.index("formula") :] for row in rows]


def test_gradients_at_weights_and_intermediates_are_the_textbooks():
    start, labels = initial_weights([2, 3, 2], 0), np.array([0, 1, 1, 0])
    x = np.random.default_rng(1).standard_normal((4, 2))
    w1, b1, w2, b2 = weights = [leaf(w) for w in start]
    w1.grad = np.ones((2, 3))
    hidden = np.tanh(x @ w1 + b1)
    logits = hidden @ w2 + b2
    walk = tg.explain(tg.softmax_cross_entropy(logits, labels, reduction="sum"))

    d2 = softmax(logits.numpy()) - one_hot(labels, 2)
    expected = [d2, d2 @ start[2].T, *network_a(start, x, one_hot(labels, 2))[1]]
    for tensor, gradient in zip([logits, hidden, *weights], expected, strict=True):
        np.testing.assert_allclose(walk.grad(tensor), gradient, atol=1e-14)
    assert (w1.grad == 1).all() and b1.grad is None and hidden.grad is None
    assert "d_add1 = d_hidden * (1 - hidden**2)" in formulas(walk)
    assert "d_b2 = d_logits.sum(axis=0)  # broadcast: summed from (4, 2)" in formulas(walk)


def test_the_table_of_a_reused_tensor():
    x = leaf(3.0)
    h = x * x
    y = h * h + h
    walk = tg.explain(y)
    assert formulas(walk)[3:] == [
        "d_y = 1",
        "d_multiply2 = d_y",
        "d_h = d_y  # share 1 of 3",
        "d_h += d_multiply2 * h  # share 2 of 3",
        "d_h += d_multiply2 * h  # share 3 of 3",
        "d_x = d_h * x  # share 1 of 2",
        "d_x += d_h * x  # share 2 of 2",
    ]
    header, *rows = str(walk).splitlines()
    results = [row[header.index("result") :].split()[0] for row in rows]
    assert results == ["9", "81", "90", "1", "1", "1", "10", "19", "57", "114"]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)
def test_running_the_formulas_gives_the_gradients(case):
    """The formulas are no decoration: executed in order, they are the backward pass."""
    arrays = case.inputs()
    inputs = [leaf(array, f"input{k}") for k, array in enumerate(arrays)]
    loss = np.sum(np.sin(case.fn(*inputs) * 1.5)) + sum(x.sum() for x in inputs)
    recording = Recording(loss)
    story = Story(recording, Names(recording, {}))
    scope = {name: op.forward for name, op in tg.ops.define.OPS.items()} | {
        "np": np,
        "scipy": scipy,
    }
    scope |= {quantity.name: quantity.value for quantity in story.values.values()}
    seed, *rules = [step for step in story.steps if step.phase == "backward"]
    scope[seed.result.name] = np.float64(1)
    for step in rules:
        # The shares of an addition are one array, which `+=` would change for both.
        exec(
            re.sub(r"(?m)^(\w+) \+= (.*)", r"\1 = \1 + (\2)", "\n".join(step.working.lines)), scope
        )
    loss.backward()
    for x in inputs:
        np.testing.assert_allclose(scope[f"d_{x.name}"], x.grad, rtol=1e-12, atol=1e-12)


def test_a_custom_op_shows_its_own_rule():
    cube = tg.define_op("cube", lambda x: x**3, lambda grad, out, x: grad * 3 * x**2)
    opaque = tg.define_op("opaque", np.sin, lambda grad, out, x: grad * np.cos(np.asarray(x)))
    x = leaf(2.0)
    y = cube(x)
    z = opaque(y)
    walk = tg.explain(z)
    assert formulas(walk)[0] == "y = cube(x)" and formulas(walk)[-1] == "d_x = d_y * 3 * x**2"
    assert "plain arrays only" in formulas(walk)[-2]
    assert walk.grad(x) == pytest.approx(12 * np.cos(8))


def test_names_come_from_tensors_variables_containers_and_models():
    def inner(x):
        for _ in range(2):
            x = x + np.tanh(x)
        return x

    model, params = tg.MLP([2, 2], seed=0), {"scale": leaf(2.0)}
    logits = model(inner(leaf([1.0, 2.0], "given")))
    assert formulas(tg.explain(np.sum(logits * params["scale"])))[:7] == [
        "tanh1 = np.tanh(given)",
        "x = given + tanh1",
        "tanh2 = np.tanh(x)",
        "x_2 = x + tanh2",
        "matmul1 = x_2 @ model.layers.0.weight",
        "logits = matmul1 + model.layers.0.bias",
        "multiply1 = logits * params['scale']",
    ]


def test_it_shows_the_values_of_the_forward_pass_and_shares_no_memory():
    w, x = leaf(2.0), leaf(3.0)
    y = w * x
    w.data += 5
    walk = tg.explain(y)
    walk.grad(x)[...] = 0
    assert walk.grad(x) == 2 and '"w\\n(): 2\\ngrad: 3"' in walk.to_dot()


def test_each_use_of_a_refilled_buffer_shows_its_own_values():
    w, buffer, total = leaf(1.0), np.zeros(1), 0
    for number in (2, 3, 3):
        buffer[0] = number
        total = total + w * buffer
    dot = tg.explain(total).to_dot()
    assert re.findall(r'"(buffer\w*)\\n\(1,\): (.*?)"', dot) == [
        ("buffer", "[2]"),
        ("buffer_2", "[3]"),
    ]


def test_a_weight_that_changed_between_two_uses_shows_both_values():
    w = leaf(2.0)
    first = np.sin(w)
    w.data += 1
    second = w**2
    walk = tg.explain(first + second)
    assert formulas(walk)[:2] == ["first = np.sin(w)", "second = w_2**2"]
    assert '"w\\n(): 2\\n' in walk.to_dot() and '"w_2\\n(): 3"' in walk.to_dot()
    assert "d_w = d_second * 2 * w_2  # share 1 of 2" in formulas(walk)
    assert walk.grad(w) == pytest.approx(np.cos(2) + 6)


def test_indexing_shows_what_it_found_though_the_weight_was_overwritten_since():
    w = leaf([1.0, 2.0])
    numbers = w.data
    picked = w[0]
    numbers[0] = 7
    assert '"w\\n(2,): [1, 2]' in tg.explain(picked).to_dot()


@pytest.mark.parametrize(
    ("name", "product", "rule"),
    [
        ("a+b", "y = s * `a+b`", "`d_a+b` = d_y * s"),
        ("2", "y = s * `2`", "d_2 = d_y * s"),
        ("if", "y = s * `if`", "d_if = d_y * s"),
        ("np", "y = s * np_2", "d_np_2 = d_y * s"),
        ("d_y", "y = s * d_y", "d_d_y = d_y_2 * s"),
    ],
)
def test_no_name_makes_a_formula_false(name, product, rule):
    s = leaf(2.0)
    y = s * leaf(3.0, name)
    lines = formulas(tg.explain(y))
    assert (lines[0], lines[-1]) == (product, rule)


def test_a_guard_is_shown_only_where_it_acts():
    def rule_of(fn, values):
        return "\n".join(formulas(tg.explain(fn(leaf(values, "x")).sum()))[4:])

    assert rule_of(tg.silu, [1.0]).endswith("d_x = d_silu1 * gate * (1 + x * (1 - gate))")
    assert "1.797" in rule_of(tg.silu, [np.inf])
    assert "np.where" not in rule_of(tg.softmax, [1.0, 2.0])
    assert "x != -np.inf" in rule_of(tg.softmax, [1.0, -np.inf])
    assert "np.where" in rule_of(tg.relu, [1.0])  # that is the rule itself
    assert "x > 100" in rule_of(lambda x: np.maximum(x, 100), [200.0])  # the user's own number


def test_gradient_sizes_show_vanishing():
    weights = [leaf(np.full((1, 1), 1e-5)) for _ in range(50)]
    h = np.ones((1, 1))
    for weight in weights:
        h = h @ weight
    sizes = tg.explain(h.sum()).gradient_sizes()
    assert list(sizes) == [*(f"weights[{k}]" for k in range(49)), "weight"]
    np.testing.assert_allclose(list(sizes.values()), 1e-245)  # its square would underflow


def test_what_cannot_be_explained_is_refused():
    x = leaf([1.0, 2.0])
    for loss, message in [
        (x, "single number"),
        (x.detach().sum(), "requires_grad"),
        (1.0, "Tensor"),
    ]:
        with pytest.raises(ValueError, match=message):
            tg.explain(loss)
    for stranger in (leaf(1.0), np.ones(2)):
        with pytest.raises(ValueError, match="No gradient reaches"):
            tg.explain(x.sum()).grad(stranger)


def test_the_size_limit_is_where_it_is_said_to_be():
    y = x = leaf(0.0)
    for _ in range(MOST_EDGES):
        y = y + 1
    assert tg.explain(y).grad(x) == 1
    with pytest.raises(GraphTooLargeError, match="2,000 edges"):
        tg.explain(y + 1)


def test_the_largest_graph_stays_under_the_limit():
    h = leaf(np.random.default_rng(0).standard_normal((30, 20)))
    for _ in range(MOST_EDGES - 1):
        h = tg.softmax(h)
    assert len(tg.explain(h.sum()).to_html().encode()) <= MOST_BYTES
    with pytest.raises(GraphTooLargeError, match="5 MB"):
        tg.explain(leaf(1.0, "w" * MOST_BYTES)).to_html()


def test_dot_has_every_edge_and_keeps_names_as_text():
    x = leaf(3.0, 'a"]; evil [label="\\N\n&lt;')
    dot = tg.explain(x * x).to_dot()
    assert dot.count("n0 -> n1;") == 2
    assert "evil" in dot and "evil" not in re.sub(r'"(\\.|[^"\\])*"', "", dot)
    assert r"\\N &amp;lt;" in dot


@given(st.lists(st.lists(st.integers(0, 30), min_size=1, max_size=3), min_size=1, max_size=25))
def test_no_two_boxes_or_long_edges_share_a_place(choices):
    tensors = [leaf([1.0]) for _ in range(3)]
    for picks in choices:
        tensors.append(np.concatenate([tensors[k % len(tensors)][:1] for k in picks]))
    vertices = list(Recording(np.concatenate(tensors[-3:]).sum()).values)
    places = lay_out(vertices)
    assert len({(row, column) for row, column, _ in places.values()}) == len(vertices)
    occupants = {}  # of each lane, in each gap between rows
    for vertex in vertices:
        for source in vertex.sources:
            top, _, lane = places[source]
            gaps = range(top, places[vertex].row)
            assert len(gaps) == 1 or (len(gaps) > 1 and lane)
            if len(gaps) > 1:
                assert all(occupants.setdefault((lane, gap), source) is source for gap in gaps)
