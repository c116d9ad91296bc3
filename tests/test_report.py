import io
import json
import re
import shutil
import sys
from collections import OrderedDict
from pathlib import Path
from xml.etree import ElementTree

import matplotlib as mpl
import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from lightning_geom import BoundaryScan, GeometryMonitor, Tracker, measure
from lightning_geom.reporting import figures, load_run, write_report
from lightning_geom.reporting.command import main
from lightning_geom.reporting.plots.rendering import render, render_image
from tests import models as m
from tests import reference
from tests.models import csv_rows, steps

NAMES = ["=1+1", "<script>x</script>", r"$\bad{$", "_层"]
FIGURES = ["depth_profiles", "heat_maps", "angles", "boundary_histograms", "pair_histograms", "mean_width"]
FORMAT_1 = Path(__file__).parent / "format_1"


class OddNames(m.LightningModule):
    def __init__(self):
        super().__init__()
        layers = OrderedDict(flat=nn.Flatten(), fc=nn.Linear(48, 20), **{name: nn.Tanh() for name in NAMES})
        for name, layer in (layers | {"head": nn.Linear(20, 3)}).items():
            self.add_module(name, layer)

    def forward(self, x):
        return nn.Sequential(*self.children())(x)

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    configure_optimizers = m.Steps.configure_optimizers


@pytest.fixture(scope="module")
def monitor(tmp_path_factory):
    torch.manual_seed(0)
    folder, data = (
        tmp_path_factory.mktemp("run") / "geometry",
        m.loader((torch.rand(48, 3, 4, 4), torch.arange(48) % 3)),
    )
    data.dataset.classes = ["<b>cat</b>", "dog", "bird"]
    callback = GeometryMonitor(dirpath=folder, strict=True, random_baseline=True)
    m.make_trainer(BoundaryScan(dirpath=folder, strict=True, report=False), callback).fit(OddNames(), data)
    return callback


def test_names_stay_text(monitor):
    page = (monitor.dirpath / "report.html").read_text(encoding="utf-8")
    assert NAMES[1] not in page and "&lt;script&gt;" in page and "&lt;b&gt;cat" in page
    assert set(NAMES) <= set(ElementTree.fromstring(render(figures(monitor)["depth_profiles"], "svg")).itertext())
    assert {row["layer"] for row in csv_rows(monitor.dirpath)} == {"input", "'=1+1", *NAMES[1:]}


def test_figures_show_the_measurements(monitor):
    drawn = figures(monitor)
    assert list(drawn) == FIGURES and drawn["angles"]._repr_png_().startswith(b"\x89PNG")
    for name, figure in drawn.items():
        assert all(ax.get_xlabel() and ax.get_title() for ax in figure.axes) and figure.axes[0].get_ylabel(), name
    lines = drawn["depth_profiles"].axes[0].lines
    for line, snapshot in zip(lines, (monitor.baseline, monitor.history[0], monitor.history[-1]), strict=False):
        assert list(line.get_ydata()[1:]) == [snapshot.scalars[name]["angle_ratio"] for name in NAMES]


def assert_image_is_the_saved_figure(figure):
    saved = Image.open(io.BytesIO(render(figure, "png"))).convert("RGB")
    assert np.array_equal(render_image(figure), saved)


@pytest.mark.slow
def test_loggers_get_the_pixels_of_the_saved_figures(monitor):
    for figure in figures(monitor).values():
        assert_image_is_the_saved_figure(figure)


def test_log_scales_common_factors_and_grids_are_drawn_as_saved():
    snapshot = measure(m.mlp(), m.vectors())
    for depth, row in enumerate(snapshot.scalars.values()):
        row |= {"mean_width": 1e8 * (depth + 1), "scale": 30.0**depth}
    with mpl.rc_context({"axes.grid": True}):
        figure = figures(snapshot)["mean_width"]
        assert_image_is_the_saved_figure(figure)
    assert figure.axes[0].yaxis.get_offset_text().get_text() == "1e8" and figure.axes[2].get_yscale() == "log"


def test_unlabelled_and_dead_networks_are_drawn(tmp_path):
    net = nn.Sequential(nn.Linear(8, 9), nn.ReLU(), nn.Threshold(1e9, 0))
    with pytest.warns(UserWarning, match="Dead layer"):
        snapshot = measure(net, m.vectors()[0])
    assert list(figures(snapshot, layer="1")) == ["depth_profiles", "angles", "pair_histograms", "mean_width"]
    write_report(snapshot, path=tmp_path / "dead.html")
    assert "<td>n/a" in (tmp_path / "dead.html").read_text()


def command(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["lightning-geom-report", *map(str, arguments)])
    main()


def test_the_command_overlays_runs(monitor, monkeypatch):
    command(monkeypatch, monitor.dirpath.parent, FORMAT_1, "-o", "both.html")
    page = Path("both.html").read_text(encoding="utf-8")
    data = json.loads(re.search('id="data">(.*?)</script>', page).group(1))
    assert [run["steps"] for run in data["runs"]] == [[0, 4, 8], [0, 4]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:500], "000000004.json is damaged"),
        (lambda text: "[]", "000000004.json is damaged"),
        (lambda text: text.replace('"scalars"', '"other"'), "lacks 'scalars'"),
        (lambda text: json.dumps(json.loads(text) | {"format": 2}), "000000004.json has format 2.*Upgrade"),
    ],
)
def test_a_damaged_or_newer_run_is_named(change, message, monkeypatch, capsys):
    file = Path(shutil.copytree(FORMAT_1, "run")) / "snapshots/000000004.json"
    file.write_text(change(file.read_text()))
    with pytest.raises(SystemExit, match="1"):
        command(monkeypatch, "run")
    assert re.search(message, capsys.readouterr().err)


def test_format_1_still_opens():
    """The fixture was written by the first release. It must never be regenerated."""
    run, rows = load_run(FORMAT_1), csv_rows(FORMAT_1)
    state, model, (x, y) = torch.load(FORMAT_1 / "state.pt", weights_only=True), m.settled(m.Plain()), m.vectors()
    tracker = Tracker(model, (x, y), layers="net.relu2")
    tracker.load_state_dict(state)
    assert steps(run) == steps(tracker) == [0, 4] and len(run.hardest.samples) == 24
    stored = [value for snapshot in run.history for row in snapshot.scalars.values() for value in row.values()]
    assert stored == [float(row["value"]) for row in rows]
    reference.assert_same_scalars(run.baseline, tracker.baseline, 0)
    assert run.history[1].histograms["net.relu2"]["angle_ratio"].counts.sum() == 48 * 47 // 2
    found = tracker.measure().scalars
    for layer, output in {"input": x, "net.relu2": model.net[:6](x)}.items():
        expected = reference.cka_to_stored_start(reference.rows(output), state["start"][layer])
        assert found[layer]["cka_to_start"] == pytest.approx(expected, abs=1e-5)
