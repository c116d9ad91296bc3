"""Opening a report in Chromium, and reading its charts."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@contextmanager
def opened(browser, path, width=1280, is_interactive=True, view="", **options):
    address, problems, requests = Path(path).absolute().as_uri(), [], []
    page = browser.new_page(viewport={"width": width, "height": 800}, **options)
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", problems.append)
    page.on("dialog", problems.append)
    page.on("request", lambda request: requests.append(request.url))
    page.goto(address + view)
    page.wait_for_selector("body[data-ready]" if is_interactive else "body")
    yield page
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    page.close()
    assert problems == [] and {url.partition("#")[0] for url in requests if not url.startswith("data:")} == {address}


def readouts(page):
    """The explorer's values with all their digits, of which it shows three."""
    shown = page.locator(".value").all()
    values = [float(each.get_attribute("title")) for each in shown]
    assert [float(each.inner_text()) for each in shown] == [float(f"{value:.3g}") for value in values]
    return values


def curves(page, chart):
    drawn = page.evaluate("id => charts.get($(id)).lines.data", chart)
    return {name: y for name, y in zip(drawn["name"], drawn["y"], strict=True) if name}


def dots(page, chart):
    """A chart's dots, without the marks that a map has on top."""
    drawn = page.evaluate("id => charts.get($(id)).dots.data", chart)
    return {
        name: [v for v, size in zip(column, drawn["size"], strict=True) if size < 10] for name, column in drawn.items()
    }


def place(page, chart, x, y):
    """Where a value lies on the chart, by the axes' ranges and their frame."""
    page.evaluate("async id => { await allDrawn(); await nextFrame(); await charts.get($(id)).view.ready; }", chart)
    (left, right), (low, high), frame = page.evaluate(
        """id => { const { figure: { x_range: x, y_range: y }, view } = charts.get($(id));
        return [[x.start, x.end], [y.start, y.end], view.frame.bbox.box]; }""",
        chart,
    )
    if page.is_checked("#logarithmic"):
        y, low, high = np.log([y, low, high])
    across, down = (x - left) / (right - left), (high - y) / (high - low)
    return {"x": frame["x"] + across * frame["width"], "y": frame["y"] + down * frame["height"]}
