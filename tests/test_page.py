"""The interactive report, in Chromium."""

import math
import re
from collections import OrderedDict
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from lightning_geom import Finding, Tracker, measure
from lightning_geom.reporting import Run, load_run, write_report
from lightning_geom.reporting.names import distinct_names, short_names
from tests import models as m
from tests import reference
from tests.browsing import browser, curves, dots, opened, place, readouts  # noqa: F401
from tests.models import blobs, csv_rows
from tests.test_findings import Model, fit, kill
from tests.test_report import FORMAT_1, NAMES, monitor  # noqa: F401

pytestmark = pytest.mark.slow


@pytest.mark.browser
def test_exploring_gives_the_values_of_the_csv_file(browser):
    callback = fit(Model(kill, lr=1e-3), report=True, extra_probes={"other": blobs(2)})
    rows = {(int(r["step"]), r["layer"], r["quantity"]): float(r["value"]) for r in csv_rows(callback.dirpath)}
    with opened(browser, callback.dirpath / "report.html") as page:
        for part in ("#findings", "details", "#overview section"):
            assert page.locator(part).first.bounding_box()["y"] < 600, "it is on the first screen"
        card = page.locator("#overview section", has_text="knn_accuracy at")
        accuracies = [rows[step, callback.history[0].features_layer, "knn_accuracy"] for step in range(0, 33, 8)]
        heights = [float(y) for y in re.findall(r",([\d.e-]+)", card.locator("path").first.get_attribute("d"))]
        assert np.corrcoef(heights, accuracies)[0, 1] == pytest.approx(-1)
        card.locator("svg").hover()
        assert card.locator(".numbers").inner_text().startswith(f"116: {accuracies[2]:.2f}"), "after the run's number"
        page.select_option("#quantity", "angle_order")
        page.select_option("#layer", label="net.1")
        page.focus("#slider")
        for _ in range(3):
            page.keyboard.press("ArrowLeft")
        assert page.inner_text("#step") == "8"
        shown = readouts(page)
        other = callback.probes["other"].history[1].scalars["net.1"]["angle_order"]
        assert shown == pytest.approx([rows[8, "net.1", "angle_order"], other], rel=1e-5)
        assert curves(page, "depth")["Model, step 8"][1:] == pytest.approx(
            [rows[8, f"net.{k}", "angle_order"] for k in (1, 3, 5)]
        )
        assert curves(page, "time")["Model, net.1"] == pytest.approx(
            [rows[k, "net.1", "angle_order"] for k in range(0, 33, 8)]
        )

        for is_log in (True, False):
            page.set_checked("#logarithmic", is_log)
            page.hover("#time", position=place(page, "time", 16, rows[16, "net.1", "angle_order"]))
            assert page.inner_text("#time .tip") == f"Model, net.1\n16: {rows[16, 'net.1', 'angle_order']:.5g}"
        page.click("#depth", position=place(page, "depth", 3, rows[8, "net.5", "angle_order"]))
        page.wait_for_selector(".layer-name:has-text('net.5')")
        assert readouts(page)[0] == pytest.approx(rows[8, "net.5", "angle_order"], 1e-5)

        page.click("#time", position=place(page, "time", 24, rows[24, "net.5", "angle_order"]))
        page.wait_for_selector("#step:text-is('24')")

        page.click("#findings button")
        assert (page.input_value("#quantity"), page.inner_text("#step")) == ("dead_units", "16")
        assert readouts(page)[0] == pytest.approx(rows[16, "net.3", "dead_units"])
        assert [len(dots(page, f"map-{stage}")["x"]) for stage in ("start", "latest")] == [256, 256]
        rings = np.array(dots(page, "map-latest")["line_alpha"]) > 0
        assert rings.tolist() == (callback.history[-1].maps["net.3"][:, 2] > 0).tolist()
        assert page.locator("#histograms .plot:visible").count() == 4
        page.get_by_label("probe other").uncheck()
        assert page.locator(".value").count() == 1


@pytest.mark.browser
def test_names_and_messages_stay_text(browser, monitor):
    run, attack = load_run(monitor.dirpath), "</script><img src=x onerror=alert(1)><!--"
    run.history[-1].colours = ['<a href="http://localhost">x</a>', "__proto__"] * 24
    run = replace(run, name=attack, findings=[Finding("scale", [attack], 0, None, attack)], warnings=[attack])
    write_report(run, FORMAT_1, path="page.html")
    with opened(browser, "page.html", width=390) as page:
        assert page.inner_text("#findings").count(attack) == 5 and attack in page.inner_text("#run-table")
        assert set(NAMES) <= set(page.locator("#layer option").all_inner_texts())
        page.locator("#runs input").nth(1).uncheck()  # Runs with other layers share an axis that has no names.
        ticks = page.evaluate(
            "[...charts.get($('depth')).figure.xaxes[0].major_label_overrides.values()].map(t => [t.type, t.text])"
        )
        assert {("PlainText", name) for name in NAMES} <= set(map(tuple, ticks))
        assert '<a href="http://localhost">x</a>' in page.inner_text("#classes") and "<b>cat" in page.inner_text(
            ".cards"
        )
        widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
        assert len(widths) >= 3 * 24 and min(widths) > 0


@pytest.mark.browser
@pytest.mark.filterwarnings("ignore:NaN or infinite")
@pytest.mark.parametrize("case", ["NaN", "no labels", "targets"])
def test_odd_runs_give_a_useful_page(browser, case):
    net, (x, y) = m.mlp(), m.vectors()
    net.fc2.weight.data[0, 0] = math.nan if case == "NaN" else 1
    targets = x[:, 0] + x[:, 1]
    snapshot = measure(net, {"NaN": (x, y), "no labels": x, "targets": (x, targets)}[case])
    write_report(snapshot, path="page.html")
    with opened(browser, "page.html") as page:
        assert ("non_finite at relu2" if case == "NaN" else "No findings") in page.inner_text("#findings")
        assert (page.inner_text(".value") == "n/a") == (case == "NaN")
        page.select_option("#layer", label="relu1")
        for quantity in page.locator("#quantity option").all_inner_texts()[::5]:
            page.select_option("#quantity", quantity)
        page.select_option("#quantity", "participation_ratio")
        assert readouts(page)[0] == pytest.approx(snapshot.scalars["relu1"]["participation_ratio"], 1e-5)
        colours = dots(page, "map-latest")["fill_color"]
        assert len(colours) == 48 and page.locator("#histograms .plot:visible").count() > 0
        if case == "targets":
            assert [colours[targets.argmin()], colours[targets.argmax()]] == ["#440154ff", "#fde724ff"], "viridis"
            assert f"target {targets.max():.3g}" in page.inner_text("#classes")


@pytest.mark.browser
def test_unlike_runs_share_a_page_at_phone_width(browser):
    (x, y), long = m.vectors(), "a_backbone_with_a_very_long_name_for_its_encoder_"
    towers = nn.Sequential(OrderedDict([(f"{long}first", nn.Tanh()), (f"{long}second", nn.Softsign())]))
    unlabelled, labelled = measure(towers, x, layers=[f"{long}first", f"{long}second"]), measure(m.mlp(), (x, y))
    write_report(Run("classes", [labelled]), Run("none", [unlabelled]), path="page.html")
    with opened(browser, "page.html", width=390) as page:
        assert page.locator("#histograms h3:visible").all_inner_texts()[3:] == ["pairs from one class", "all pairs"]
        assert (
            page.inner_text("#depth-key")
            == "Solid: the chosen step. Band: two standard errors. Grey dots: 0.32 by chance."
        )
        page.get_by_role("checkbox", name="classes").uncheck()
        assert page.input_value("#map-run") == "1" and page.is_hidden("#separation")
        page.get_by_role("checkbox", name="classes").check()
        page.select_option("#layer", label="relu1")
        assert page.input_value("#map-run") == "0"
        label = page.locator("#layer option").last.inner_text()
        assert label.endswith("second") and len(label) <= 24
        page.select_option("#layer", label=label)
        assert page.input_value("#map-run") == "1" and page.inner_text("#map-layer") == f"at {long}second"


@pytest.mark.browser
def test_the_log_scale_has_ticks_and_says_what_it_leaves_out(browser):
    snapshot = measure(m.mlp(), m.vectors())
    for layer, value in zip(snapshot.scalars, (0, 0.8, 17), strict=True):
        snapshot.scalars[layer] |= {"rms": value, "dead_units": 0}
    write_report(snapshot, path="page.html")
    with opened(browser, "page.html") as page:
        page.select_option("#quantity", "rms")
        assert page.is_hidden("#left-out")
        page.check("#logarithmic")
        assert page.is_visible("#left-out")
        assert page.evaluate("charts.get($('depth')).figure.yaxes[0].ticker.ticks") == [1, 2, 5, 10]
        page.select_option("#quantity", "dead_units")
        assert page.is_disabled("#logarithmic")


def test_a_long_run_stays_under_10_mb():
    net = nn.Sequential(*(part for _ in range(16) for part in (nn.Linear(8, 8), nn.Tanh())))
    snapshot = measure(net, m.vectors(200))
    snapshot.maps = {layer: np.tile(rows, (5, 1)) for layer, rows in snapshot.maps.items()}
    write_report(Run("long", [replace(snapshot, step=k) for k in range(2000)], snapshot), path="page.html")
    assert len(snapshot.scalars) == 17 and Path("page.html").stat().st_size < 10e6


def test_the_map_shows_the_principal_components_and_the_boundary_points():
    x, y = m.vectors(90)
    x = x * torch.tensor([5, 3, 1, 1, 1, 1, 1, 1])
    tracker = Tracker(nn.Sequential(nn.Tanh()), (x, y), dirpath="run", report=False)
    for _ in range(3):
        tracker.measure()
    left, values, _ = np.linalg.svd(reference.rows(x - x.mean(0)), full_matrices=False)
    expected, history = abs(left[:, :2] * values[:2]), load_run("run").history
    assert abs(history[-1].maps["input"][:, :2]) == pytest.approx(expected / expected.max(), abs=2e-3)
    closest = reference.boundary(reference.distances(reference.rows(x)), y.numpy())[3]
    assert set(history[0].maps["input"][:, 2].nonzero()[0]) == set(closest)
    assert history[0].colours == [str(int(label)) for label in y] and history[1].maps == tracker.history[1].maps == {}


def test_short_names_keep_the_part_that_differs():
    names = [
        f"model.0.auto_model.encoder.layer.{k}{end}"
        for k in range(6)
        for end in (".intermediate.intermediate_act_fn", "")
    ]
    short = short_names(["input", *names])
    assert len(set(short.values())) == 13 and short["input"] == "input" and max(map(len, short.values())) <= 24
    assert all(str(k // 2) in short[name] for k, name in enumerate(names))
    towers = short_names([f"{tower}_model.encoder.layers.0.mlp.activation" for tower in ("text", "vision")], 16)
    assert len(set(towers.values())) == 2


def test_runs_of_one_name_are_told_apart():
    folders = ["/out/lr=1/geometry", "/out/lr=2/geometry", "/x", "", ""]
    assert distinct_names(["a", "a", "b", "c", "c"], folders) == ["a (lr=1)", "a (lr=2)", "b", "c #4", "c #5"]
