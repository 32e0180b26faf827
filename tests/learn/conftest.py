"""A headless Chromium, shared by the tests of each file on explain's page."""

import shutil

import pytest

SCREENS = {
    "desktop": {"viewport": {"width": 1280, "height": 800}},
    "phone": {"viewport": {"width": 360, "height": 700}, "is_mobile": True, "has_touch": True},
}


@pytest.fixture(scope="module")
def screens():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on the PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium)
        yield {screen: browser.new_page(**options) for screen, options in SCREENS.items()}


@pytest.fixture
def screen():
    return "desktop"


@pytest.fixture
def show(screens, screen, tmp_path):
    """Opens a walkthrough or some HTML. Afterwards: no error, and no request but for the files."""
    page, problems = screens[screen], []
    listeners = {
        "console": lambda message: problems.append(message.text),
        "pageerror": lambda error: problems.append(error),
        "request": lambda r: r.url.startswith(tmp_path.as_uri()) or problems.append(r.url),
    }
    for event, listener in listeners.items():
        page.on(event, listener)

    def opened(walk):
        path = tmp_path / f"walk{len(list(tmp_path.iterdir()))}.html"
        path.write_text(walk, "utf-8") if isinstance(walk, str) else walk.save(path)
        page.goto(path.as_uri())
        return page

    yield opened
    for event, listener in listeners.items():
        page.remove_listener(event, listener)
    page.emulate_media(color_scheme="light")
    assert problems == []
