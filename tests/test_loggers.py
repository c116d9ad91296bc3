import json
import re
from pathlib import Path

import pytest
import torch
import wandb
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger, WandbLogger
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from lightning_geom import BoundaryScan, GeometryMonitor
from tests import models as m
from tests.curves import csv_curves
from tests.models import blobs, loader, make_trainer, monitor
from tests.test_findings import Model, kill
from tests.test_measure import MeanNorm
from tests.wandb_file import offline_runs

STARRED = """
angle_distortion angle_ratio boundary_margin cka_to_start closest_inter_angle_ratio closest_inter_euclidean
closest_inter_euclidean_ratio euclidean_distortion farthest_intra_angle_ratio farthest_intra_euclidean
farthest_intra_euclidean_ratio knn_accuracy mean_width mean_width_normalized participation_ratio scale
boundary_margin_control closest_inter_angle_ratio_control closest_inter_euclidean_ratio_control
farthest_intra_angle_ratio_control farthest_intra_euclidean_ratio_control
""".split()  # noqa: SIM905
OVERVIEW = """
accuracy linear_accuracy
knn_accuracy boundary_margin_lift participation_ratio mean_cosine angle_ratio euclidean_distortion mean_width_normalized
cka_to_start dead_units outlier_ratio time_share
""".split()  # noqa: SIM905
KEY = "geom_angle_ratio/net.2"


@pytest.fixture(scope="module")
def logged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logged")
    torch.manual_seed(0)
    # A run that Lightning did not create, and so has not given an axis.
    run = wandb.init(dir=folder)
    loggers = [WandbLogger(experiment=run, save_dir=folder), TensorBoardLogger(folder), CSVLogger(folder, "csv")]
    callback = GeometryMonitor(strict=True, random_baseline=True)
    model = m.Plain(
        nn.Sequential(nn.Flatten(), nn.Linear(16, 30), nn.ReLU(), nn.Linear(30, 20), nn.ReLU(), nn.Linear(20, 3))
    )
    trainer = make_trainer(callback, BoundaryScan(strict=True, report=False, log_samples=True), logger=loggers)
    try:
        trainer.fit(model, loader((torch.rand(48, 1, 4, 4), torch.arange(48) % 3)))
    finally:
        wandb.finish()
    (offline,) = offline_runs(folder)
    expected = {snapshot.step: snapshot.scalars["net.2"]["angle_ratio"] for snapshot in callback.history}
    assert list(expected) == [0, 4, 8]
    return offline, loggers, callback, expected


def test_wandb_curves_start_at_step_zero_on_the_axis_of_the_loss(logged):
    run, _, callback, expected = logged
    assert run.curve(KEY) == expected and list(run.curve("loss")) == list(range(8))
    assert run.axes["geom*"] == "trainer/global_step"
    assert {key.split("/")[0] for row in run.history for key in row if key.startswith("geom_")} == {
        f"geom_{name}" for name in STARRED
    }
    assert run.summary[KEY] == expected[8]
    assert run.summary["geometry_random/angle_ratio/net.2"] == callback.baseline.scalars["net.2"]["angle_ratio"]


def test_wandb_histograms_images_and_tables(logged):
    run, _, callback, expected = logged
    histograms = run.curve("geometry_histograms/closest_inter_angle_ratio/net.4")
    assert list(histograms) == [0, 4, 8]
    assert (
        histograms[8]["values"] == callback.history[-1].histograms["net.4"]["closest_inter_angle_ratio"].counts.tolist()
    )
    for name in ("depth_profiles", "heat_maps", "angles", "boundary_histograms", "pair_histograms", "mean_width"):
        with Image.open(run.files / run.curve(f"geometry/{name}")[8]["path"]) as picture:
            assert picture.width > 600 and len(picture.getcolors(1 << 24)) > 50
    table = run.table("geometry/layers")
    assert ["net.2", "latest", expected[8]] in [row[:3] for row in table["data"]]
    assert {row[1] for row in table["data"]} == {"random", "start", "latest"}
    chart = run.table("geometry_charts/angle_ratio_table")["data"]
    assert {step: value for step, key, value in chart if key == "00 net.2"} == expected
    hardest = run.table("geometry/hardest_samples")
    assert len(hardest["data"]) == 24 and hardest["columns"][:4] == ["score", "index", "label", "image"]
    assert hardest["data"][0][3] is not None
    doubtful = run.table("geometry_audit/label_errors")
    assert len(doubtful["data"]) == 24 and doubtful["data"][0][doubtful["columns"].index("image")] is not None
    assert run.table("geometry_audit/counts")["data"][0][:2] == ["train", 48]


def test_tensorboard_and_csv(logged):
    _, loggers, callback, expected = logged
    events = EventAccumulator(loggers[1].log_dir, {"histograms": 0, "scalars": 0}).Reload()
    assert {event.step: event.value for event in events.Scalars(KEY)} == pytest.approx(expected)
    assert [event.step for event in events.Scalars("loss")] == list(range(8))
    assert [
        e.histogram_value.num for e in events.Histograms("geometry_histograms/closest_inter_angle_ratio/net.4")
    ] == [48] * 3
    assert "geometry/depth_profiles" in events.Tags()["images"]
    curves = csv_curves(loggers[2])
    assert curves[KEY] == expected and list(curves["loss"]) == list(range(8))
    assert curves["geometry_random/angle_ratio/net.2"] == {0: callback.baseline.scalars["net.2"]["angle_ratio"]}


@pytest.mark.parametrize(
    ("model", "options", "updates"), [(m.GAN, {}, [0, 4, 8]), (m.Plain, {"accumulate_grad_batches": 3}, [0, 2, 4])]
)
def test_the_axis_counts_updates_as_lightning_does(model, options, updates):
    logger = CSVLogger(".")
    make_trainer(monitor(), logger=logger, **options).fit(model(), loader())
    assert list(csv_curves(logger)["geom_mean_width/input"]) == updates


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        ("default", {"mean_width", "mean_width_normalized", "rankme", "mean_norm"}),
        ("all", {"mean_width", "mean_width_normalized", "mean_width_stderr", "rankme", "mean_norm"}),
        (["mean_width_stderr", "mean_norm"], {"mean_width_stderr", "mean_norm"}),
    ],
)
def test_log_chooses_for_loggers_alone(log, expected):
    logger, callback = CSVLogger("."), monitor(log=log, metrics=["mean_width", "rankme", MeanNorm()])
    trainer = make_trainer(callback, logger=logger)
    trainer.fit(m.Plain(), loader())
    assert {key[5:].split("/")[0] for key in csv_curves(logger) if key.startswith("geom_")} == expected
    assert sum(key.startswith("geom_") for key in trainer.callback_metrics) == 3 * 5
    assert callback.dirpath == Path(logger.log_dir).absolute() / "geometry"


def test_points_keep_their_step_when_wandb_syncs_tensorboard(tmp_path):
    logger = WandbLogger(save_dir=tmp_path, sync_tensorboard=True)
    try:
        make_trainer(monitor(extra_probes={"train": "train"}), logger=logger).fit(m.Plain(), loader())
    finally:
        wandb.finish()
    (run,) = offline_runs(tmp_path)
    for key in ("geom_scale/net.relu2", "geom_scale/train/net.relu2"):
        assert [row[run.axes["geom*"]] for row in run.history if key in row] == [0, 4, 8]


def test_the_overview_and_the_page_reach_wandb(logged):
    run, _, callback, _ = logged
    keys = {key for row in run.history for key in row if key.startswith("geometry_overview/")}
    assert keys == {f"geometry_overview/{name}" for name in OVERVIEW}
    last = callback.history[-1].scalars
    assert run.curve("geometry_overview/boundary_margin_lift")[8] == last["net.4"]["boundary_margin_lift"]
    assert run.curve("geometry_overview/dead_units")[8] == max(
        last[layer]["dead_units"] for layer in ("net.2", "net.4")
    )
    assert all(0 < share < 1 for share in run.curve("geometry_overview/time_share").values())
    page = run.files / run.curve("geometry/report")[8]["path"]
    uploaded, local = (file.read_text() for file in (page, callback.dirpath / "report.html"))
    assert '<img alt="sample' not in uploaded
    uploaded, local = (json.loads(re.search(r'id="data">(.*?)</script>', text)[1]) for text in (uploaded, local))
    for stage in ("start", "latest"):
        assert local["runs"][0]["stages"][stage]["map"]
        local["runs"][0]["stages"][stage]["map"] = None
    assert len(local["runs"][0]["descriptions"]) == 48 and len(local["runs"][0]["hardest"]) == 12
    assert len(local["runs"][0]["predicted"]) == 48
    local["runs"][0] |= {"descriptions": None, "predicted": None, "hardest": []}
    assert uploaded == local


@pytest.mark.slow
def test_findings_reach_the_loggers_and_overview_logs_no_other_curve(tmp_path):
    loggers = [WandbLogger(save_dir=tmp_path, offline=True), TensorBoardLogger(tmp_path)]
    callback = GeometryMonitor(log="overview", random_baseline=True)
    try:
        make_trainer(callback, logger=loggers, max_epochs=3).fit(Model(kill, lr=1e-3), loader(blobs(), 32))
    finally:
        wandb.finish()
    (run,), (finding,) = offline_runs(tmp_path), callback.findings
    assert run.alerts == [("dead_units at net.3", str(finding))]
    assert run.table("geometry/findings")["data"] == [["dead_units", "net.3", 16, None, finding.message]]
    others = {
        key for row in (*run.history, run.summary) for key in row if key.startswith("geom") and "_overview/" not in key
    }
    assert others == {"geometry/findings", "geometry/report"}
    text = EventAccumulator(loggers[1].log_dir).Reload().Tensors("geometry/findings/text_summary")[0]
    assert text.step == 16 and text.tensor_proto.string_val[0].startswith(b"    dead_units at net.3")


def test_an_overview_key_can_be_watched():
    saver = ModelCheckpoint("saved", monitor="geometry_overview/knn_accuracy", mode="max")
    make_trainer(callback := monitor(every_n_steps=100), saver, enable_checkpointing=True).fit(m.Plain(), loader())
    best = max(snapshot.scalars["net.relu2"]["knn_accuracy"] for snapshot in callback.history[1:])
    assert len(callback.history) == 3 and float(saver.best_model_score) == pytest.approx(best)
