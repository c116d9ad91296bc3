"""The report never shows one thing under the name of another, and a view of it can be shared. In Chromium."""

import math
from dataclasses import replace
from pathlib import Path
from urllib.parse import parse_qs, quote, urlparse

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from lightning_geom import GeometryWarning, Tracker, measure
from lightning_geom.experiments.models import cifar_cnn, mlp
from lightning_geom.reporting import Run, load_run, show, write_report
from tests import models as m
from tests.browsing import browser, curves, dots, opened, place, readouts  # noqa: F401
from tests.models import blobs
from tests.test_findings import Model, fit

pytestmark = [pytest.mark.slow, pytest.mark.browser, pytest.mark.filterwarnings("ignore:.*Dead layer")]

CLASSES = ["ant", "bee & <b>", "cat", "dog"]
STEPS = range(0, 33, 8)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    def kill_late(net):
        net[4].bias[:30] -= 1000

    torch.manual_seed(0)
    model = Model(kill_late, lr=2e-3)
    model.net[0].bias.data[:12] -= 1000  # So the layer with the most dead units changes during the run.
    folder = tmp_path_factory.mktemp("run")
    fit(model, dirpath=folder, class_names=CLASSES, name="first", random_baseline=True)
    return load_run(folder)


def values(run, layer, quantity):
    return [snapshot.scalars[layer][quantity] for snapshot in run.history]


def lines(page, chart, name):
    drawn = page.evaluate("id => charts.get($(id)).lines.data", chart)
    return [(x, y) for x, y, own in zip(drawn["x"], drawn["y"], drawn["name"], strict=True) if own == name]


def heading(page, chart):
    section = page.locator(f"section.chart:has(#{chart})")
    return section.locator("h3").inner_text(), section.locator(".shows").inner_text()


def scored(run, name, accuracy):
    last = run.history[-1]
    return replace(
        run, name=name, history=[*run.history[:-1], replace(last, output=last.output | {"accuracy": accuracy})]
    )


@pytest.mark.parametrize("way", ["back", "reload", "a new tab"])
def test_the_address_keeps_the_view_and_the_controls_agree_with_the_charts(browser, run, way):
    other = "#2 & <i>=%"
    write_report(run, replace(run, name=other), path="page.html")

    def check(page):
        page.wait_for_selector("body[data-ready]")
        assert (page.input_value("#quantity"), page.inner_text("#step")) == ("angle_ratio", "24")
        assert page.locator("#layer option:checked").inner_text() == "net.1" and page.is_checked("#logarithmic")
        assert heading(page, "time") == ("angle_ratio through time", "At net.1")
        assert curves(page, "time") == {
            "for no change": [1, 1],
            "random weights": pytest.approx([run.baseline.scalars["net.1"]["angle_ratio"]] * 2),
            "first, net.1": pytest.approx(values(run, "net.1", "angle_ratio")),
        }
        assert not page.get_by_label(other).is_checked() and len(dots(page, "map-latest")["x"]) == 64

    with opened(browser, "page.html") as page:
        page.select_option("#quantity", "angle_ratio")
        page.select_option("#layer", label="net.1")
        page.check("#logarithmic")
        page.focus("#slider")
        page.keyboard.press("ArrowLeft")
        page.get_by_label(other).uncheck()
        page.get_by_role("button", name=CLASSES[1], exact=True).click()
        view = urlparse(page.url).fragment
        assert parse_qs(view)["hide"] == [other]
        if way == "back":
            page.goto("data:text/plain,another page")
            page.go_back()
        elif way == "reload":
            page.reload()
        check(page)
    if way == "a new tab":
        with opened(browser, "page.html", view=f"#{view}") as page:
            check(page)


def test_an_address_from_another_report_gives_the_default_view(browser, run):
    write_report(run, path="page.html")
    attack = quote("<img src=x onerror=alert(1)>")
    with opened(
        browser, "page.html", view=f"#quantity=constructor&layer={attack}&step=x&class={attack}&pairs=1"
    ) as page:
        assert heading(page, "time") == ("knn_accuracy through time", "At net.5") and page.inner_text("#step") == "32"
        assert len(dots(page, "map-latest")["x"]) == 256
        page.evaluate("location.hash = 'quantity=rms&layer=net.3'")
        page.wait_for_selector("h3:text-is('rms through time')")


def test_runs_of_other_architectures_keep_their_own_order_and_theory(browser):
    data = torch.randn(48, 3, 32, 32), torch.arange(48) % 3
    shallow, deep = measure(mlp((3, 32, 32), 3, [16, 16]), data), measure(cifar_cnn((3, 32, 32), 3), data)
    write_report(Run("mlp", [shallow]), Run("cnn", [deep]), path="page.html")
    with opened(browser, "page.html", view="#quantity=participation_ratio") as page:
        for name, snapshot in {"mlp": shallow, "cnn": deep}.items():
            ((x, y),) = lines(page, "depth", f"{name}, step 0")
            assert x == pytest.approx(np.linspace(0, 1, len(snapshot.scalars)))
            assert y == pytest.approx([row["participation_ratio"] for row in snapshot.scalars.values()])
        assert {name for name in curves(page, "angles") if "theory" in name} == {
            f"theory for ReLU depth {k}" for k in (2, 4)
        }
        layer = list(deep.scalars)[2]
        page.click("#depth", position=place(page, "depth", x[2], y[2]))
        assert page.locator("#layer option:checked").inner_text() == layer
        page.get_by_label("mlp").uncheck()
        assert lines(page, "depth", "cnn, step 0")[0][0] == list(range(len(deep.scalars))), "alone, it has its names"


def test_a_card_opens_its_own_curve(browser, run):
    write_report(run, path="page.html")
    by_layer = np.array([values(run, f"net.{k}", "dead_units") for k in (1, 3, 5)])
    assert len(set(by_layer.argmax(0))) > 1
    expected = {
        "dead_units": by_layer.max(0),
        "knn_accuracy": values(run, "net.5", "knn_accuracy"),
        "accuracy": [snapshot.output["accuracy"] for snapshot in run.history],
    }
    with opened(browser, "page.html") as page:
        for quantity, curve in expected.items():
            page.select_option("#layer", label="net.3")
            page.click(f"#overview [data-quantity={quantity}]")
            levels = ("by chance", "for a constant guess", "random weights")
            assert [y for name, y in curves(page, "time").items() if name not in levels] == [pytest.approx(curve)]


def test_twelve_runs_all_have_their_numbers_and_can_be_told_apart(browser, run):
    accuracies = [0.4 + 0.04 * k for k in (3, 1, 4, 0, 11, 5, 9, 2, 6, 8, 7, 10)]
    write_report(*(scored(run, f"lr={k}", v) for k, v in enumerate(accuracies)), path="page.html")
    with opened(browser, "page.html", width=390) as page:
        card = page.locator("#overview [data-quantity=accuracy]")
        assert card.locator(".numbers > span").all_inner_texts() == [f"{k}{v:.2f}" for k, v in enumerate(accuracies, 1)]
        assert card.locator(".best").inner_text() == "50.84" and "Higher is better" in card.inner_text()
        assert (
            page.inner_text(".verdict") == "5lr=4 has the highest accuracy, but the probe cannot tell it from 12lr=11."
        )
        assert page.locator("#overview [data-quantity=participation_ratio] .best").count() == 0
        drawn = page.evaluate("({...charts.get($('time')).numbers.data})")
        assert drawn["text"] == [str(k) for k in range(1, 13)] and len(set(drawn["text_color"])) == 12
        page.locator("#angles").scroll_into_view_if_needed()
        assert page.locator("#runs").bounding_box()["y"] == 0, "the switches stay in sight"
        page.locator("#runs").get_by_role("button", name="only").nth(4).click()
        assert page.locator(".value").count() == 1


def test_failed_jobs_of_a_sweep_are_named(browser):
    def crash(_):
        raise KeyError

    fit(Model(), name="sound", dirpath="sweep/0/geometry")
    with pytest.raises(KeyError):
        fit(Model(crash), name="crashed", dirpath="sweep/1/geometry")
    Path("sweep/2/.hydra").mkdir(parents=True)
    with pytest.warns(GeometryWarning, match="sweep/2 is left out"):
        write_report("sweep", path="page.html")
    with opened(browser, "page.html") as page:
        early, late = page.locator("#troubles li").all_inner_texts()
        assert "sweep/2" in early and "may have failed" in early
        assert late == "crashed ended with KeyError. It was last measured at step 8."
        assert page.locator("#troubles").bounding_box()["y"] < page.locator("#overlay").bounding_box()["y"]


def test_each_chart_says_which_step_it_shows(browser, run):
    write_report(run, path="page.html")
    with opened(browser, "page.html") as page:
        assert page.locator(".fixed-steps:visible").count() == 0
        page.focus("#slider")
        page.keyboard.press("ArrowLeft")
        assert heading(page, "depth")[1] == "At step 24" and page.locator(".fixed-steps:visible").count() == 3
        assert [heading(page, f"map-{stage}")[0] for stage in ("start", "latest")] == [
            "Map at step 0",
            "Map at step 32",
        ]
        stages = "At net.5. Solid: step 32. Dashed: step 0. Dotted: random weights."
        assert heading(page, "histogram-3")[1] == heading(page, "angles")[1] == stages
        assert heading(page, "histogram-0")[1] == f"{stages} Thick and pale: permuted labels."


@pytest.mark.parametrize("is_phone", [True, False], ids=["tap", "hover"])
def test_a_tooltip_has_the_right_value_until_the_next_tap(browser, run, is_phone):
    write_report(run, path="page.html")
    size = {"width": 390, "has_touch": True, "is_mobile": True} if is_phone else {}
    with opened(browser, "page.html", view="#quantity=rms&layer=net.1&log=0", **size) as page:
        (page.tap if is_phone else page.hover)(
            "#time", position=place(page, "time", 16, values(run, "net.1", "rms")[2])
        )
        for quantity in ("rms", "angle_order", "outlier_ratio"):
            page.evaluate("name => { $('quantity').value = name; $('quantity').onchange(); }", quantity)
            page.evaluate("async () => { await allDrawn(); await nextFrame(); }")
            assert page.is_visible("#time .tip")
            label, shown = page.inner_text("#time .tip").split(": ")
            assert label == "net.1\n16" and float(shown) == pytest.approx(values(run, "net.1", quantity)[2], rel=1e-4)
        page.evaluate("() => { $('quantity').value = 'angle_ratio'; $('quantity').onchange(); }")
        ratio = values(run, "net.1", "angle_ratio")[2]
        margin = 2 * ratio / run.history[2].samples ** 0.5
        assert page.inner_text("#time .tip") == f"net.1\n16: {ratio:.2f} ± {margin:.2f}"
        (page.tap if is_phone else page.hover)("#explanation")
        assert page.is_hidden("#time .tip")


def test_a_change_of_pooling_breaks_the_line(browser):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    bert = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=30, num_labels=3, **sizes))
    snapshot = measure(bert, m.loader(**m.texts()))
    write_report(snapshot, path="page.html")
    with opened(browser, "page.html", view="#quantity=participation_ratio") as page:
        layers = list(snapshot.scalars)
        joined = [[layers[k] for k in x] for x, _ in lines(page, "depth", "step 0")]
        assert joined[:2] == [["input", "bert.encoder.layer.0", "bert.encoder.layer.1"], [snapshot.features_layer]]
        assert "input to bert.encoder.layer.1: averaged over positions" in page.inner_text("#depth-key")


def test_accuracies_have_chance_a_band_and_few_digits(browser, run):
    write_report(run, path="page.html")
    with opened(browser, "page.html", view="#quantity=knn_accuracy&layer=net.1") as page:
        accuracies = np.array(values(run, "net.1", "knn_accuracy"))
        margins = 2 * np.sqrt(1.5 * accuracies * (1 - accuracies) / 256)
        assert curves(page, "time")["by chance"] == pytest.approx([0.25, 0.25], abs=0.005)
        (band,) = page.evaluate("charts.get($('time')).bands.data.y")
        assert band == pytest.approx([*(accuracies + margins), *(accuracies - margins)[::-1]], abs=0.005)
        assert page.inner_text(".value") == f"{accuracies[-1]:.2f} ± {band[4] - accuracies[-1]:.2f}"
        assert page.inner_text("#explanation").endswith("has its class. Higher is better.")
        assert page.get_attribute("footer a", "href") == "https://arxiv.org/abs/1504.08291"


def test_the_key_of_the_map_names_the_classes_and_filters(browser, run):
    write_report(run, path="page.html")
    with opened(browser, "page.html") as page:
        assert page.locator("#classes button").all_inner_texts() == CLASSES
        every = np.array(dots(page, "map-latest")["x"])
        for name in ("ant", "dog", "cat", "ant"):
            page.get_by_role("button", name=name, exact=True).click()
        assert dots(page, "map-latest")["x"] == every[blobs(1)[1] >= 2].tolist()


def test_a_chart_zooms_and_saves_as_a_picture_that_names_its_run_and_layer(browser, run):
    write_report(run, path="page.html")
    shown_steps = "[charts.get($('time')).figure.x_range.start, charts.get($('time')).figure.x_range.end]"
    with opened(browser, "page.html", view="#quantity=rms&layer=net.1&log=0") as page:
        section, whole = page.locator("section.chart:has(#time)"), page.evaluate(shown_steps)
        section.locator(".zoom").click()
        corners = [place(page, "time", step, values(run, "net.1", "rms")[0]) for step in (8, 24)]
        page.drag_and_drop(
            "#time", "#time", source_position=corners[0] | {"y": 40}, target_position=corners[1] | {"y": 200}, steps=5
        )
        page.focus("#slider")
        page.keyboard.press("ArrowLeft")
        assert page.evaluate(shown_steps) == pytest.approx([8, 24], abs=1) and page.inner_text("#step") == "24"
        section.locator(".zoom").click()
        assert page.evaluate(shown_steps) == whole

        page.evaluate(
            """() => { const { prototype } = CanvasRenderingContext2D, { fillText } = prototype; window.written = [];
            prototype.fillText = function (...all) { written.push(all[0]); fillText.apply(this, all); }; }"""
        )
        for chart in ("time", "map-latest", "histogram-0"):
            page.evaluate("async () => { await nextFrame(); written.length = 0; }")
            with page.expect_download() as saving:
                page.click(f"section.chart:has(#{chart}) .save")
            written, name = page.evaluate("written"), saving.value.suggested_filename
            assert (
                "first" in written
                and any("At net.1" in text for text in written)
                and "first" in name
                and "net.1" in name
            )
            pixels = np.array(Image.open(saving.value.path()).convert("RGB")).astype(int)
            plot = pixels[-2 * math.floor(page.locator(f"#{chart}").bounding_box()["height"]) :]
            assert (plot[..., 2] - plot[..., 0] > 100).sum() > 300, "the blue curve or class is in it"


def test_the_inline_report_works_inside_a_frame(browser):
    tracker = Tracker(m.mlp(), m.vectors(), name='"></iframe><b>')
    tracker.measure()
    Path("notebook.html").write_text("<meta charset=utf-8>" + show(tracker)._repr_html_(), encoding="utf-8")
    with opened(browser, "notebook.html", is_interactive=False) as page:
        frame = page.frames[1]
        frame.wait_for_selector("body[data-ready]")
        frame.select_option("#quantity", "rms")
        assert frame.inner_text("h1") == 'Geometry of "></iframe><b>'
        assert readouts(frame)[0] == pytest.approx(tracker.history[0].scalars["relu2"]["rms"], 1e-5)


def test_the_stored_runs_of_all_releases_open(browser):
    folders = [Path(__file__).parent / name for name in ("format_1", "release_2/indexed", "release_2/stream")]
    folders += [
        file.parent
        for file in (Path(__file__).parent / "release_3").glob("*/**/run.json")
        if "probes" not in file.parts
    ]
    assert len(folders) > 4
    for sources in [*([folder] for folder in folders), folders]:
        write_report(*sources, path="page.html")
        with opened(browser, "page.html", view="#quantity=participation_ratio") as page:
            last = [load_run(folder).history[-1] for folder in sources]
            expected = [snapshot.scalars[snapshot.features_layer]["participation_ratio"] for snapshot in last]
            shown = readouts(page)
            assert all(any(text == pytest.approx(value, 1e-5) for text in shown) for value in expected)


@pytest.mark.parametrize(("layer", "better"), [("net.1", "neither, before the features"), ("net.5", "higher")])
def test_a_worse_run_gets_no_credit_for_an_early_layer(browser, run, layer, better):
    def changed(name, accuracy, neighbours):
        scalars = run.history[-1].scalars
        last = replace(run.history[-1], scalars=scalars | {layer: scalars[layer] | {"knn_accuracy": neighbours}})
        return scored(replace(run, history=[*run.history[:-1], last]), name, accuracy)

    write_report(changed("good", 0.9, 0.3), changed("bad", 0.5, 0.8), path="page.html")
    with opened(browser, "page.html") as page:
        assert "good has the best accuracy" in page.inner_text(".verdict")
        assert f"first part at {layer}, by step 32, in knn_accuracy" in page.inner_text(".pairing summary")
        assert page.locator(".pairing td").all_inner_texts()[-4:] == ["32", *["0.80 against 0.30"] * 2, better]
