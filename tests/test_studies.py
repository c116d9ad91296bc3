"""Every experiment at a small size, judged by the numbers in its `results.csv`."""

import csv
import math

import hydra
import pytest
import torch
from hydra.utils import instantiate
from lightning.pytorch import seed_everything
from PIL import Image
from pytest import approx
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_geom.experiments import loggers, synthetic
from lightning_geom.experiments.app import CONF
from lightning_geom.experiments.errors import UsageError
from lightning_geom.experiments.job import Job
from lightning_geom.experiments.studies.claims import Row, judge, log_slope
from lightning_geom.experiments.studies.training import boundary_verdict

pytestmark = pytest.mark.slow

SMALL_APPROXIMATION = "study.samples=600 study.widths=[8,32,128]"


def run(folder, experiment, options=""):
    """The measured and the predicted column, each by quantity and case."""
    overrides = [
        f"experiment={experiment}",
        *["logger=csv"] * ("logger=" not in options),
        *"data.download=false trainer=cpu trainer.enable_progress_bar=false callbacks.geometry.report=false".split(),  # noqa: SIM905
        f"callbacks.geometry.dirpath='{folder}/geometry'",
        f"callbacks.checkpoint.dirpath='{folder}/checkpoints'",
        *options.split(),
    ]
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        config = hydra.compose("config", overrides)
    job = Job(config, folder)
    seed_everything(config.seed, verbose=False)
    instantiate(config.study, _partial_=True, _convert_="all")(job)
    loggers.close(job.logger, failed=False)
    assert job.name.startswith(experiment)
    with (folder / "results.csv").open() as file:
        rows = list(csv.DictReader(file))
    measured = {(row["quantity"], row["case"]): float(row["measured"]) for row in rows}
    assert len(measured) == len(rows)
    assert all(map(math.isfinite, measured.values()))
    return measured, {(row["quantity"], row["case"]): float(row["predicted"]) for row in rows if row["predicted"]}


def figures(folder):
    return {path.stem for path in folder.glob("figures/*.png") if Image.open(path).convert("L").getextrema()[0] < 50}


def test_random_layer(tmp_path, capsys):
    sizes = "study.samples=100 study.features=64 study.widths=[256,1024,4096] study.cell_widths=[2,64]"
    ours, theirs = run(tmp_path, "random_layer", f"{sizes} study.dimensions=[2,8] study.pair_units=200000")
    for case in ("45 degrees", "90 degrees", "180 degrees"):
        assert ours["angle_ratio", case] == approx(theirs["angle_ratio", case], rel=0.02)
        assert ours["squared_distance", case] == approx(theirs["squared_distance", case], rel=0.02)
        assert ours["squared_distance", case] < 0.75 * theirs["squared_distance", f"{case}, as printed"]
    assert theirs["squared_distance", "180 degrees, as printed"] == approx(3)
    assert theirs["hamming_error_slope", "gmm"] == approx(-1 / 6)
    for model in ("gmm", "sparse"):
        for error in ("hamming", "recovery", "distance", "cosine"):
            assert ours[f"{error}_error_slope", model] == approx(-0.5, abs=0.12)
        assert ours["printed_distance_error_slope", model] > -0.1
        assert ours["cell_diameter", f"{model}, m=64"] < 0.5 < 2 < ours["cell_diameter", f"{model}, m=2"]
        assert ours["recovery_error_slope", f"{model}, against w"] > 0.5
    assert figures(tmp_path) == {"one_pair", "against_width", "against_dimension"}
    (claim,) = (line for line in capsys.readouterr().out.splitlines() if "Theorem 2" in line)
    assert claim.split()[-4:] == ["-0.5", "holds", "to", "25%"]


def test_mean_width(tmp_path):
    sizes = "study.samples=200 study.features=32 study.parts=10 study.dimensions=[1,4] study.units=256 study.depth=3"
    ours, theirs = run(tmp_path, "mean_width", f"{sizes} study.cap_features=2500 study.cap_units=25")
    for model in ("gmm", "sparse"):
        layer = f"{model}, tightest layer"
        assert 1 < ours["stretch", layer] < theirs["stretch", layer] < 1.5
        assert 0.5 < ours["width_ratio", layer] < 0.8
        assert 10 < ours["cover", layer] < theirs["cover", layer]
        assert ours["mean_width", f"{model}, k=1"] < ours["mean_width", f"{model}, k=4"]
        # Ten lines through the origin meet the sphere in twenty points.
        assert ours["log_training_set", f"{model}, k=1"] == approx(math.log(20))
    assert ours["cap_stretch", "corrected"] == approx(1 + math.sqrt(2500 / 25), rel=0.05)
    assert theirs["cap_stretch", "as printed"] == approx(1.02, abs=0.001)
    assert theirs["cap_stretch", "corrected"] == approx(21, rel=0.01)
    assert ours["cap_cover", "as printed"] > ours["cap_cover", "corrected"] == 1
    assert figures(tmp_path) == {"through_depth", "bounds"}


def test_angles_by_depth(tmp_path):
    options = "model=cifar_cnn model.input_size=32 data=digits study.samples=60 study.depths=[1,3] study.units=1024"
    ours, theirs = run(tmp_path, "angles_by_depth", options)
    spans = ("0 to 45", "45 to 90", "90 to 180")
    for span in spans:
        for depth in (1, 3):
            key = "angle_ratio", f"dense, depth {depth}, {span}"
            assert ours[key] == approx(theirs[key], rel=0.06)
        assert ours["angle_ratio", f"cifar_cnn, depth 3, {span}"] < ours["angle_ratio", f"cifar_cnn, depth 1, {span}"]
    assert sum(ours["pairs", f"dense, {span}"] for span in spans) == 60 * 59 / 2
    assert ours["angle_order", "dense, depth 1"] > 0.95
    assert figures(tmp_path) == {"dense", "cifar_cnn"}


def test_mnist(tmp_path):
    ours, theirs = run(tmp_path, "mnist", "data=digits data.limit=240 data.batch_size=20 model.epochs=3 model.lr=0.005")
    assert ours["test_error", "epoch 3"] < min(0.2, ours["test_error", "epoch 1"])
    assert ours["euclidean_ratio_inter", "epoch 3"] == approx(1, abs=0.05)
    assert theirs["boundary_margin", "epoch 2"] == ours["boundary_margin", "random"]
    assert figures(tmp_path) == {"boundary_histograms", "pair_histograms", "depth_profiles"}


def test_cifar10_reads_the_monitor_at_the_papers_layer(tmp_path):
    ours, _ = run(tmp_path, "cifar10", "data=digits data.limit=40 model.epochs=1")
    with (tmp_path / "geometry" / "scalars.csv").open() as file:
        stored = {(r["step"], r["layer"], r["quantity"]): float(r["value"]) for r in csv.DictReader(file)}
    assert ours["boundary_margin", "epoch 1"] == approx(stored["1", "pool3", "boundary_margin"])
    assert ours["angle_ratio_inter", "random"] < 0.5 < 0.9 < ours["euclidean_ratio_inter", "random"] < 1.1


def test_imagenet(tmp_path):
    """Classes differ in their top half, and the saved network reads nothing else."""
    generator = torch.Generator().manual_seed(0)
    for name in range(3):
        (folder := tmp_path / "images" / "val" / str(name)).mkdir(parents=True)
        for number in range(8):
            pixels = torch.randint(256, (8, 8, 3), generator=generator, dtype=torch.uint8)
            pixels[:4] = pixels[:4] // 16 + 200 * (torch.arange(3) == name)
            Image.fromarray(pixels.numpy()).save(folder / f"{number}.png")
    weight = torch.randn(64, 3, 8, 8, generator=generator) * (torch.arange(8) < 4)[:, None]
    state = {"linear1.weight": weight.flatten(1), "head.weight": torch.ones(3, 64)}
    torch.save(state, tmp_path / "net.pt")
    model = f"model=mlp model.widths=[64] model.bias=false init=checkpoint init.path='{tmp_path}/net.pt'"
    ours, _ = run(tmp_path, "imagenet", f"{model} data.root='{tmp_path}/images' data.size=8")
    assert ours["boundary_margin", "checkpoint"] > 5 > 2 > ours["boundary_margin", "random"]
    assert ours["farthest_intra_euclidean_ratio", "checkpoint"] < 0.2
    assert ours["farthest_intra_euclidean_ratio", "random"] == approx(1, abs=0.25)


def test_random_features(tmp_path):
    ours, theirs = run(tmp_path, "random_features", "model.widths=[32,8] model.epochs=6 study.draws=3")
    assert ours["accuracy", "0 frozen"] > 0.85
    assert ours["accuracy", "0 frozen"] > ours["accuracy", "1 frozen"] > ours["accuracy", "2 frozen"] > 0.2
    # The draws must differ. Whether the chosen one also wins on the other half is chance at this size.
    assert 0 < abs(ours["best_draw", "on the other half"] - theirs["best_draw", "on the other half"]) < 0.2
    assert figures(tmp_path) == {"accuracy"}


def test_approximation_and_scalars_for_a_plain_logger(tmp_path):
    ours, theirs = run(tmp_path, "approximation", SMALL_APPROXIMATION)
    for name in ("relu", "cos", "sigmoid", "tanh", "hardtanh"):
        assert ours["error", f"{name}, width 128"] < ours["error", f"{name}, width 8"] / 5
    assert ours["error", "square, width 128"] == approx(theirs["error", "square, width 128"], rel=1e-6)
    assert ours["error", "square, width 128"] > 0.7
    with next(tmp_path.rglob("metrics.csv")).open() as file:
        (logged,) = csv.DictReader(file)
    assert float(logged["results_error/relu, width 8"]) == ours["error", "relu, width 8"]


def test_depth_separation_and_tensorboard(tmp_path):
    ours, _ = run(
        tmp_path, "depth_separation", "study.depths=[2,3] study.restarts=8 study.steps=200 logger=tensorboard"
    )
    assert [ours[name, "L=2"] for name in ("layers", "nodes", "linear_pieces")] == [12, 18, 64]
    assert [ours[name, "L=3"] for name in ("layers", "nodes", "linear_pieces")] == [22, 33, 2048]
    for case in ("L=2", "L=3"):
        assert ours["shallow_error", f"{case}, one tent"] < 1 / 32 < ours["shallow_error", case] < 0.26
    events = EventAccumulator(str(next(tmp_path.rglob("events.out.*")).parent)).Reload()
    assert events.Tags()["images"] == ["figures/depth_separation"]
    assert events.Scalars("results_linear_pieces/L=3")[0].value == 2048


def test_gradient_flow(tmp_path):
    ours, theirs = run(tmp_path, "gradient_flow", "model.widths=[16] study.samples=64 study.steps=5 study.halvings=2")
    assert ours["gap_slope", "weights"] == approx(1, abs=0.1)
    assert ours["gap_slope", "angle_distortion"] == approx(1, abs=0.1)
    assert 0.8 < ours["squared_distance_over_bound", "largest"] < 1
    (end,) = (key for key in ours if key[0] == "squared_distance")
    assert ours[end] < theirs[end] < 0.1
    assert figures(tmp_path) == {"descent_and_flow", "strongly_convex"}


def test_wandb_gets_the_table_and_the_image(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    run(tmp_path, "approximation", f"{SMALL_APPROXIMATION} logger=wandb")
    (media,) = tmp_path.glob("wandb/offline-run-*/files/media")
    assert "square, width 128" in next(media.rglob("results*.table.json")).read_text()
    assert len(list(media.rglob("error_by_width*.png"))) == 1


@pytest.mark.parametrize(
    ("experiment", "options", "message"),
    [
        ("random_layer", "study.widths=[64]", "study.widths must be a rising list"),
        ("random_layer", "study.parts=8", "study.parts must exceed"),
        ("mean_width", "study.radius=0", "study.radius must be a positive number"),
        ("approximation", "study.samples=10", "study.samples must be an integer of at least 1024"),
        ("depth_separation", "study.depths=[5]", "study.depths may go to 4"),
        ("angles_by_depth", "model=mlp model.input_size=8 study.samples=8", "has 3 ReLU layers"),
        ("random_features", "init=he", "needs init=random_features"),
        ("mnist", "data=digits train=false", "train=true"),
        ("mnist", "data=digits data.limit=20 study.layer=pool9", "Unknown layer 'pool9'"),
        ("mnist", "data=digits data.limit=20 callbacks.geometry.random_baseline=false", "random_baseline"),
    ],
)
def test_bad_options(tmp_path, experiment, options, message):
    with pytest.raises(UsageError, match=message):
        run(tmp_path, experiment, options)


def test_projections_fix_their_set_and_remove_noise():
    noise = 0.001 * torch.randn(50, 256, generator=torch.Generator().manual_seed(0))
    gmm, sparse = synthetic.gmm(50, 256, 3, 5), synthetic.sparse(50, 256, 3, 10)
    for points, project in (
        (gmm.points, lambda x: synthetic.project_on_subspaces(x, gmm.basis)),
        (sparse.points, lambda x: synthetic.project_on_atoms(x, sparse.basis, 3)),
    ):
        assert points.norm(dim=1).max() == approx(1)
        torch.testing.assert_close(project(points), points)
        assert (project(points + noise) - points).norm() / noise.norm() == approx(math.sqrt(3 / 256), rel=0.25)


def test_log_slope():
    assert log_slope([1, 4, 64], [6, 3, 0.75]) == approx(-0.5)


def test_a_claim_gets_the_verdict_of_its_worst_row():
    rows = [
        Row("q", "near", 1.01, "~", 1),
        Row("q", "far", 0.5, "~", 1),
        Row("bound", "a", 3, "<=", 2),
        Row("q", "b", 9),
    ]
    assert judge(rows, "words", "here", "q", "near", slack=0.02).verdict == "holds to 2%"
    assert judge(rows, "words", "here", "q", slack=0.02)[2:] == ({"measured": 0.5, "claimed": 1}, "does not hold")
    assert judge(rows, "words", "here", "bound").verdict == "does not hold"
    assert judge([Row("q", "", math.nan, "<", 1)], "words", "here", "q").verdict == "not measured"


@pytest.mark.parametrize(
    ("trained", "control", "verdict"),
    [
        (0.8, 0.98, "holds"),
        (0.8, 0.85, "holds, but mostly without classes too"),
        (0.99, 1, "does not hold"),
        (1.2, 1, "does not hold"),
    ],
)
def test_a_boundary_claim_is_judged_against_its_control(trained, control, verdict):
    names = "farthest_intra_euclidean_ratio", "farthest_intra_euclidean_ratio_control"
    assert (
        boundary_verdict(names[0], dict.fromkeys(names, 1.0), dict(zip(names, (trained, control), strict=True)))
        == verdict
    )


def test_an_experiment_ends_with_a_few_claims_and_the_closing_table_has_the_control(tmp_path, capsys):
    ours, _ = run(tmp_path, "mnist", "data=digits model.epochs=2")
    printed = capsys.readouterr().out.splitlines()
    quantity, start = "closest_inter_euclidean_ratio", next(k for k, line in enumerate(printed) if "verdict" in line)
    expected = [ours[quantity, "random"], ours[quantity, "epoch 2"], ours[f"{quantity}_control", "epoch 2"]]
    assert printed[start].split() == ["claim", "source", "random", "trained", "control", "verdict"]
    assert printed[start + 2].split()[12:15] == [f"{value:.3g}" for value in expected] and len(printed) - start < 12
    assert any(line.split()[:4] == ["layer", "random", "trained", "control"] for line in printed)
    assert ["pool2", *(f"{value:.2f}" for value in expected)] in [line.split()[:4] for line in printed]
