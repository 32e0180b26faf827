"""Jobs that a student or an instructor brings to the page, on a desktop and on a phone."""

import re

import numpy as np
import pytest
from reference import one_hot, softmax

import tinygrad_mlp as tg
from tinygrad_mlp.learn.explain.page import MOST_BYTES

expect = pytest.importorskip("playwright.sync_api").expect


@pytest.fixture(params=["desktop", "phone"])
def screen(request):
    return request.param


def leaf(values, name=None):
    return tg.Tensor(values, requires_grad=True, name=name)


def go_to(page, formula):
    page.locator("#lines button", has_text=formula).first.click()


def figure(page, name):
    return page.locator(f'figure[data-name="{name}"]').first


def cell(page, element):
    return page.locator(f'td[title="{element}"]').first


def texts(locator):
    return locator.all_text_contents()


def chosen(page):
    return page.locator(".equation p").first.text_content()


def iris():
    x, y = tg.datasets.iris()
    model = tg.MLP([4, 16, 16, 3], seed=0)
    loss = tg.softmax_cross_entropy(model(x), y)
    walk = tg.explain(loss)
    loss.backward()
    return walk, model


def small():
    x = np.array([[1.0, 2.0], [3.0, -4.0], [5.0, 6.0]])
    w = leaf([[0.5, -1.0], [2.0, 0.25]])
    z = x @ w
    loss = np.sum(z**2)
    return tg.explain(loss)


def test_any_element_of_a_gradient_can_be_read(show):
    walk, model = iris()
    page = show(walk)
    go_to(page, "d_model.layers.0.bias =")
    cell(page, "d_model.layers.0.bias[1]").click()
    assert float(chosen(page).split()[-1]) == pytest.approx(model[0].bias.grad[1], rel=5e-4)
    assert page.locator(".equation .names").count() == 150
    page.check("#digits")
    page.fill("#place", "-1")
    page.press("#place", "Enter")
    assert chosen(page).startswith("d_model.layers.0.bias[15] =")
    assert float(chosen(page).split()[-1]) == model[0].bias.grad[15]
    expect(cell(page, "d_model.layers.0.bias[15]")).to_have_class("chosen")

    page.fill("#place", "16")
    page.press("#place", "Enter")
    assert "(16,)" in page.evaluate("place.validationMessage") and "[15]" in chosen(page)
    figure(page, "d_add1").locator(".cells").evaluate("pane => pane.scrollTo(1e6, 1e6)")
    cell(page, "d_add1[149, 15]").click()
    assert "It comes from step" in page.inner_text("#equations")


def test_an_element_shows_its_arithmetic_and_can_be_followed(show):
    page = show(small())
    go_to(page, "d_w =")
    cell(page, "d_w[1, 0]").click()
    assert chosen(page) == "d_w[1, 0] = 244"
    names = "x[0, 1] * d_z[0, 0] + x[1, 1] * d_z[1, 0] + x[2, 1] * d_z[2, 0]"
    assert texts(page.locator(".names")) == [names]
    assert texts(page.locator(".numbers")) == ["2 * 9 + (-4) * (-13) + 6 * 29"]
    marked = page.eval_on_selector_all("td.source", "cells => cells.map(cell => cell.title)")
    assert sorted(marked) == sorted(re.findall(r"\w+\[.*?\]", names))

    page.locator(".names button", has_text="d_z[1, 0]").click()
    assert chosen(page) == "d_z[1, 0] = -13"
    assert texts(page.locator(".numbers")) == ["1 * 2 * (-6.5)"]
    page.locator(".names button", has_text=re.compile(r"^z\[")).click()
    assert texts(page.locator(".numbers")) == ["3 * 0.5 + (-4) * 2"]
    page.go_back()
    expect(page.locator(".subject")).to_have_text("d_z[1, 0]")


def test_the_address_keeps_the_place(show):
    page = show(iris()[0])
    page.locator("#slider").fill("14")
    page.locator("#detail td").nth(1).click()
    address, element = page.url, chosen(page)

    def away_and_back():
        page.goto("about:blank")
        page.go_back()

    def sent():
        page.goto("about:blank")
        page.goto(address)

    for arrive in (page.reload, away_and_back, sent):
        arrive()
        expect(page.locator("#counter")).to_have_text("Step 15 of 24")
        assert page.input_value("#slider") == "14" and chosen(page) == element
    page.goto(address.split("#")[0] + "#step=999&array=x&element=-1")
    expect(page.locator("#counter")).to_have_text("Step 24 of 24")


def deep_mlp():
    model = tg.MLP([4, *[4] * 29, 3], seed=0)
    return tg.explain(tg.softmax_cross_entropy(model(np.ones((2, 4))), [0, 1]))


def rnn():
    w, u, h = leaf(np.eye(3) / 2), leaf(np.ones((2, 3))), np.zeros((1, 3))
    for x in np.random.default_rng(0).standard_normal((20, 1, 2)):
        h = np.tanh(h @ w + x @ u)
    return tg.explain(h.sum())


def l2_penalty():
    model = tg.MLP([4, 8, 8, 8, 8, 3], seed=0)
    penalty = sum((p**2).sum() for p in model.parameters())
    return tg.explain(tg.softmax_cross_entropy(model(np.ones((2, 4))), [0, 1]) + 0.01 * penalty)


STEPS_WITH_SOMETHING_OUT_OF_SIGHT = """() => steps.map((_, at) => at).filter((at) => {
  show(at);
  const isOnTop = (element) => {
    const { left, right, top, bottom } = element.getBoundingClientRect();
    const corners = [[left + 4, top + 4], [right - 4, bottom - 4]];
    return corners.every((corner) => element.contains(document.elementFromPoint(...corner)));
  };
  const needed = document.querySelectorAll(".vertex.current, #next, #previous, #slider, h1");
  const panes = [document.documentElement, byId("detail")];
  const spills = panes.some((pane) => pane.scrollWidth > pane.clientWidth);
  return spills || ![...needed].every(isOnTop);
})"""
SMALLEST_TEXT = """() => Math.min(...[...document.querySelectorAll("main *")].map((element) =>
  parseFloat(getComputedStyle(element).fontSize) * visualViewport.scale))"""


@pytest.mark.parametrize("network", [deep_mlp, rnn, l2_penalty])
def test_large_graphs_keep_the_current_node_in_view_and_legible(show, network):
    page = show(network())
    assert page.evaluate(STEPS_WITH_SOMETHING_OUT_OF_SIGHT) == []
    assert page.evaluate(SMALLEST_TEXT) >= 12
    page.locator("#lines").scroll_into_view_if_needed()
    expect(page.locator("#next")).to_be_in_viewport(ratio=1)
    expect(page.locator(".vertex.current")).to_be_in_viewport(ratio=1)


SPILLING_BOXES = """boxes => boxes.filter((box) =>
  box.scrollWidth > box.clientWidth || box.scrollHeight > box.clientHeight).length"""


def test_a_scalar_keeps_its_sign(show):
    page = show(tg.explain(leaf(-0.06789, "w") * -1.234e-105))
    page.keyboard.press("End")
    assert page.locator(".vertex").first.inner_text().split() == [
        *["w", "=", "-0.06789", "grad", "-1.234e-105"]
    ]
    assert page.eval_on_selector_all(".vertex", SPILLING_BOXES) == 0


def test_depth_is_spoken_of_only_where_there_is_some(show):
    def verdict(loss):
        return " ".join(texts(show(tg.explain(loss)).locator("#sizes p")))

    def chain(scale, depth):
        h = np.ones((1, 1))
        for _ in range(depth):
            h = h @ leaf([[scale]]).T
        return h.sum()

    features = [1e5, 1e3, 10, 0.1]
    assert verdict((sum(leaf(1.0) * x for x in features) + leaf(0.0) - 3) ** 2) == ""
    assert "vanishes" in verdict(chain(1e-200, 5))  # 0 in every layer

    h = np.ones((1, 1))
    for scale in (1.0, 1.0, 1e-200, 1e-200):
        h = np.cos(h @ leaf([[scale]]) - 1)
    assert re.search(r"vanishes from \S+ to 0\.$", verdict(h.sum()))
    h = np.ones((1, 1))
    for _ in range(5):
        h = np.sin(h @ leaf([[100.0]]))
    assert "explodes" in verdict(h.sum())


def test_a_name_with_an_operator_leaves_the_formula_true(show):
    s = leaf(2.0)
    page = show(tg.explain(s * leaf(3.0, "a+b")))
    assert page.inner_text(".formula") == "multiply1 = s * `a+b`"
    assert page.text_content(".names") == "s * `a+b`"


def test_each_step_has_the_values_of_its_time(show):
    w, buffer, total = leaf(1.0), np.zeros(1), 0
    for number in (2, 3, 4):
        buffer[0] = number
        total = total + w * buffer
        w.data *= 10
    page = show(tg.explain(total))
    for step, numbers in enumerate(["1 * 2", "10 * 3", "100 * 4"], 1):
        go_to(page, f"multiply{step} =")
        assert page.text_content(".numbers") == numbers
        assert ("Changed between" in page.inner_text("#detail")) == (step > 1)
    page.keyboard.press("End")
    assert chosen(page) == "d_w = 9"


def test_a_nan_is_named_placed_and_traced_to_its_start(show):
    x = np.ones((100, 30))
    x[77, 2] = -1
    w = leaf(np.ones(30))
    with np.errstate(invalid="ignore"):
        logs = np.log(x * w)
        page = show(tg.explain(np.tanh(logs).mean()))
    assert page.inner_text("#first-flaw") == "NaN first appears in logs[77, 2], at step 2."
    page.click("#first-flaw button")
    assert chosen(page) == "logs[77, 2] = NaN" and page.text_content(".numbers") == "np.log(-1)"
    assert "1 NaN at [77, 2]" in figure(page, "logs").inner_text()
    assert cell(page, "logs[77, 2]").text_content() == "NaN"
    assert texts(page.locator(".vertex:has(.begins) .name")) == ["logs"]
    assert texts(page.locator(".vertex:has(.flaw.value) .name")) == ["logs", "tanh1", "mean1"]

    v = leaf([4.0, 0.0])
    with np.errstate(all="ignore"):
        page = show(tg.explain(np.sum(0 * np.sqrt(v))))
    assert "NaN first appears in d_v[1]" in page.inner_text("#first-flaw")
    assert texts(page.locator(".begins")) == ["NaN in the gradient starts here"]


def test_infinity_is_announced_only_if_it_does_harm(show):
    x, mask = leaf([1.0, 2.0]), np.array([0, -np.inf])
    page = show(tg.explain(tg.softmax(x + mask)[0]))
    assert page.inner_text("#first-flaw") == "" and "1 inf at [1]" in page.inner_text("#detail")
    page = show(tg.explain(np.sum(x + mask)))
    assert page.inner_text("#first-flaw") == "inf comes in with mask[1], at step 1."


def test_layers_are_named_and_their_formulas_teach(show):
    model = tg.Sequential(tg.Dense(2, 3, "gelu", seed=0), tg.LayerNorm(3), tg.Dropout(0.5, seed=0))
    x, v, labels = np.array([[1.0, 2.0], [-1.0, 0.5]]), leaf([1.0, 2.0, 3.0]), np.array([2, 0])
    logits = model(x) @ np.diag(v)
    page = show(tg.explain(tg.softmax_cross_entropy(logits, labels)))
    everything = page.evaluate("steps.map((_, at) => (show(at), document.body.innerText)).join()")
    assert not re.search(r"e\+308|Slot|constant|<|undefined|null", everything)
    assert page.locator(".vertex", has_text="LayerNorm").count() == 10

    go_to(page, "gelu1 = gelu(add1)")
    assert texts(page.locator(".formula"))[1] == "gelu1 = add1 * normal_cdf(add1)"
    go_to(page, "variance =")
    assert "in LayerNorm model.layers.1 variance = " in page.inner_text("#detail")
    go_to(page, "* mask")
    assert "in Dropout" in page.inner_text("#detail")
    assert set(texts(figure(page, "mask").locator("td"))) == {"0", "2"}
    go_to(page, "np.add.at")
    assert "in np.diag" in page.inner_text("#detail")
    cell(page, "scatter_add1[1, 1]").click()
    assert page.text_content(".names") == "v[1]"

    go_to(page, "d_logits =")
    assert page.locator(".formula").first.inner_text().splitlines() == [
        "probabilities = softmax(logits, axis=-1)",
        "d_logits = d_cross_entropy1 / 2 * (probabilities - targets)",
    ]
    page.check("#digits")
    probabilities = softmax(logits.numpy())
    cell(page, "d_logits[1, 0]").click()
    results = [float(text) for text in texts(page.locator(".result"))[:2]]
    expected = [(probabilities - one_hot(labels, 3))[1, 0] / 2, probabilities[1, 0]]
    assert results == pytest.approx(expected, rel=1e-12)


def test_a_users_own_module_is_named(show):
    class Gate(tg.Module):
        def forward(self, x):
            return x * tg.sigmoid(x)

    page = show(tg.explain(Gate()(leaf(1.0))))
    assert page.locator(".vertex", has_text="Gate").count() == 2


def test_the_keyboard_does_all_that_the_mouse_can(show):
    def tab_to(selector, key="Tab"):
        for _ in range(25):
            page.keyboard.press(key)
            if page.evaluate("selector => document.activeElement.matches(selector)", selector):
                return
        pytest.fail(f"Tab never reaches {selector}")

    def press(*keys):
        for key in keys:
            page.keyboard.press(key)

    page = show(iris()[0])
    tab_to(".vertex")
    press("ArrowDown", "ArrowDown", "Enter")
    assert page.inner_text(".formula").startswith("add1 =")
    tab_to(".bar")
    press("ArrowDown", "Enter")
    assert page.inner_text(".formula").startswith("d_model.layers.1.weight =")
    tab_to("#lines button")
    press("ArrowUp", "Enter")
    assert page.inner_text(".formula").startswith("d_tanh1 =")
    tab_to('[data-name="d_tanh1"] .cells')
    press("PageDown", "ArrowDown", "ArrowRight")
    assert chosen(page).startswith("d_tanh1[6, 1] =")
    tab_to(".names button")
    press("ArrowDown", "ArrowDown", "Enter")
    assert chosen(page).startswith("d_matmul2[6, 1] =")
    tab_to(".cells", "Shift+Tab")
    step = page.input_value("#slider")
    press("Escape", "ArrowRight")
    assert int(page.input_value("#slider")) == int(step) + 1


LEFT_EDGES = """(element, words) => words.map((word) => {
  const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
  while (!walker.nextNode().data.includes(word));
  const range = new Range(), start = walker.currentNode.data.indexOf(word);
  range.setStart(walker.currentNode, start);
  range.setEnd(walker.currentNode, start + word.length);
  return range.getBoundingClientRect().left;
})"""


def test_names_in_any_script_are_whole_and_in_order(show):
    weight, bias = "وزن", "انحياز"
    long = "隠れ層の重み行列とバイアスを合わせた非常に長い名前のテンソル" * 2
    z = leaf(1.0, weight) - leaf(2.0, bias)
    page = show(tg.explain(z * leaf(3.0, long)))
    for selector in (".formula", ".names", "#lines button"):
        edges = page.locator(selector).first.evaluate(LEFT_EDGES, [weight, "-", bias])
        assert edges == sorted(edges)
    assert {weight, bias, long} < set(texts(page.locator(".vertex .name")))
    assert page.eval_on_selector_all(".vertex", SPILLING_BOXES) == 0
    assert page.evaluate(STEPS_WITH_SOMETHING_OUT_OF_SIGHT) == []


def test_above_its_limit_the_page_keeps_a_window_and_says_so(show):
    x = np.random.default_rng(0).standard_normal((4000, 200))
    x[3500, 150] = np.nan
    w = leaf(np.arange(200.0))
    y = x @ w
    walk = tg.explain(y.sum())
    assert 0.9 * MOST_BYTES < len(walk.to_html().encode()) <= MOST_BYTES
    page = show(walk)
    assert "under 5 MB, this page keeps only a window" in figure(page, "x").inner_text()
    assert "window" not in figure(page, "w").inner_text()
    assert f"max {np.nanmax(x):.4g}" in figure(page, "x").inner_text()
    assert chosen(page) == "y[3500] = NaN" and "+ NaN * 150" in page.inner_text("#equations")
    cell(page, "x[3500, 1]").click()
    assert chosen(page) == f"x[3500, 1] = {x[3500, 1]:.4g}"
    page.fill("#place", "0, 0")
    page.press("#place", "Enter")
    assert chosen(page) == "x[0, 0] = ?" and "outside the window" in page.inner_text("#equations")


def test_the_window_holds_the_number_that_made_a_nan(show):
    x = np.random.default_rng(0).uniform(1, 2, (4000, 200))
    x[3500, 150] = -3
    with np.errstate(invalid="ignore"):
        page = show(tg.explain(np.log(leaf(x)).sum()))
    assert page.text_content(".numbers") == "np.log(-3)"
