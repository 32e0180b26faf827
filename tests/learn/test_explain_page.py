"""The page, driven in headless Chromium."""

import numpy as np
import pytest
from reference import initial_weights, network_a, one_hot, softmax

import tinygrad_mlp as tg

playwright = pytest.importorskip("playwright.sync_api")


def numbers(page, name):
    cells = page.locator(f'figure[data-name="{name}"]').first.locator("td")
    return np.array(cells.all_text_contents(), float)


def reuse():
    x = tg.Tensor(3.0, requires_grad=True)
    h = x * x
    y = h * h + h
    return tg.explain(y)


def test_keys_step_through_a_reused_tensor(show):
    page = show(reuse())
    assert page.inner_text(".formula") == "h = x * x" and numbers(page, "h") == 9
    for _ in range(6):
        page.keyboard.press("ArrowRight")
    assert page.inner_text("#counter") == "Step 7 of 10"
    assert "y = h * h + h" in page.inner_text(".site")
    assert page.locator(".lesson td").all_text_contents() == ["1", "9", "10"]
    assert "must wait" in page.inner_text(".lesson") and "has 2 of 3" in page.inner_text("#graph")
    page.keyboard.press("ArrowRight")
    assert "All have arrived" in page.inner_text(".lesson")
    page.keyboard.press("End")
    page.keyboard.press("ArrowRight")
    assert page.locator(".lesson td").all_text_contents() == ["57", "57", "114"]
    page.keyboard.press("Home")
    assert "grad " not in page.inner_text("#graph")
    page.press("#backward", "Enter")
    assert page.inner_text(".formula") == "d_y = 1"


def test_buttons_step_through_network_a(show):
    start, targets = initial_weights([2, 3, 2], 0), one_hot([0, 1, 1, 0], 2)
    x = np.random.default_rng(1).standard_normal((4, 2))
    w1, b1, w2, b2 = (tg.Tensor(w, requires_grad=True) for w in start)
    hidden = np.tanh(x @ w1 + b1)
    logits = hidden @ w2 + b2
    page = show(tg.explain(tg.softmax_cross_entropy(logits, targets, reduction="sum")))

    a = np.tanh(x @ start[0] + start[1])
    loss, grads = network_a(start, x, targets)
    expected = dict(zip(["d_w1", "d_b1", "d_w2", "d_b2"], grads, strict=True))
    expected |= {"hidden": a, "sum1": loss, "d_logits": softmax(a @ start[2] + start[3]) - targets}
    for step in range(18):
        if step:
            page.click("#next")
        name = page.inner_text(".formula").splitlines()[-1].split()[0]
        assert ("Broadcast" in page.inner_text("#detail")) == (name in ("d_b1", "d_b2"))
        if name in expected:
            np.testing.assert_allclose(numbers(page, name), np.ravel(expected.pop(name)), 5e-4)
    assert not expected and page.get_attribute("#next", "aria-disabled") == "true"
    page.click("#previous")
    assert page.inner_text(".formula") == "d_b1 = d_add1.sum(axis=0)"
    page.locator(".vertex", has_text="w2").click()
    assert page.inner_text(".formula") == "d_w2 = hidden.T @ d_matmul2"
    page.locator("#lines li").nth(2).click()
    assert page.inner_text(".formula") == "hidden = np.tanh(add1)"


def test_fifty_layers_stay_navigable(show):
    model = tg.MLP([8, *[16] * 49, 3], "sigmoid", seed=0)
    x = np.random.default_rng(0).standard_normal((64, 8))
    loss = tg.softmax_cross_entropy(model(x), np.arange(64) % 3)
    page = show(tg.explain(loss))
    assert page.locator(".bar").count() == 50 and "vanishes" in page.inner_text("#sizes")
    page.locator(".bar").nth(20).click()
    playwright.expect(page.locator(".vertex.current")).to_be_in_viewport(ratio=1)
    loss.backward()
    facts = page.locator('figure[data-name="d_model.layers.20.weight"] .facts span')
    shown = [fact.split()[1] for fact in facts.all_text_contents()]
    grad = model[20].weight.grad
    expected = [grad.min(), grad.max(), grad.mean(), np.sqrt(np.mean(grad**2))]
    np.testing.assert_allclose(np.array(shown, float), expected, 5e-4)


def equations(page):
    return page.locator(".numbers").all_text_contents()


def test_a_heat_map_keeps_an_outlier_and_leads_to_it(show):
    array = np.zeros((200, 100), np.float32)
    array[198, 97] = -0.1
    page = show(tg.explain(np.sum(tg.Tensor(array, requires_grad=True, name="w"))))
    assert equations(page)[-1] == " + … 19000 more"
    heat = page.locator(".heat")
    box = heat.bounding_box()
    heat.click(position={"x": box["width"] - 1, "y": box["height"] - 1})
    page.check("#digits")
    assert page.locator(".equation p").first.inner_text() == "w[198, 97] = -0.1"


def test_a_users_op_is_opened_up_if_it_can_be_traced(show):
    cube = tg.define_op("cube", lambda x: x**3, lambda grad, out, x: grad * 3 * x**2)
    opaque = tg.define_op("opaque", lambda x: np.asarray(x)[::-1], lambda grad, out, x: grad[::-1])
    page = show(tg.explain(opaque(cube(tg.Tensor([-2.0, 1.0], requires_grad=True))).sum()))
    assert "Inside cube" in page.inner_text("#detail") and equations(page) == ["(-2)**3"]
    page.keyboard.press("ArrowRight")
    assert "cannot be written out" in page.inner_text("#equations")
    page.keyboard.press("End")
    assert equations(page) == ["1 * 3 * (-2)**2"]


def test_positions_that_were_not_kept_give_no_false_sum(show):
    ids = np.random.default_rng(0).integers(5, size=600_000)
    page = show(tg.explain(tg.Tensor(np.arange(5.0), requires_grad=True)[ids].sum()))
    assert equations(page) == [str(ids[0])]
    page.keyboard.press("End")
    assert float(page.inner_text(".result")) == pytest.approx(np.sum(ids == 0), rel=5e-4)
    assert "no room" in page.inner_text("#equations") and equations(page) == []


def test_a_rounded_number_does_not_pass_for_exact(show):
    page = show(tg.explain(tg.Tensor(44826.0, requires_grad=True) + tg.Tensor(20000.0)))
    assert equations(page) == ["4.483e+4 + 20000"]


def test_two_in_one_notebook_are_independent(show):
    page = show(f'<meta charset="utf-8">{reuse()._repr_html_()}{reuse()._repr_html_()}')
    first, second = page.frames[1:]
    first.click("#next")
    page.keyboard.press("ArrowRight")
    playwright.expect(first.locator("#counter")).to_have_text("Step 3 of 10")
    assert second.inner_text("#counter") == "Step 1 of 10"


def test_light_and_dark(show):
    def brightness():
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        return int(colour.removeprefix("rgb(").split(",")[0])

    page = show(reuse())
    assert brightness() > 200
    page.emulate_media(color_scheme="dark")
    assert brightness() < 50
    page.click("#theme")
    assert brightness() > 200


def test_names_and_source_lines_stay_text(show):
    name = "</script><b id=made>$data & <!--"
    x = tg.Tensor(2.0, requires_grad=True, name=name)
    page = show(tg.explain(np.sin(x)))  # </script><i id=made>
    assert name in page.inner_text(".formula") and "<i id=made>" in page.inner_text(".site")
    assert page.locator("#made").count() == 0


def test_odd_arrays_can_be_shown(show):
    x = tg.Tensor(np.ones((2, 0)), requires_grad=True)
    y = tg.Tensor(np.arange(-1.0, 23).reshape(2, 3, 4), requires_grad=True)
    with np.errstate(all="ignore"):
        rows = np.concatenate([np.log(y).ravel(), *[y[0, 0]] * 20])
        page = show(tg.explain(x.sum() + rows[y.argmax()] + rows.sum()))
    seen = ""
    for _ in range(int(page.get_attribute("#slider", "max"))):
        seen += page.text_content("#detail")
        page.keyboard.press("ArrowRight")
    assert all(text in seen for text in ("no elements", "1 NaN at", "-inf", "Used 20 times"))
    assert not any(text in seen for text in ("undefined", "null", "false", "[object"))
    assert show(tg.explain(tg.Tensor(1.0, True))).inner_text(".formula") == "d_loss = 1"
