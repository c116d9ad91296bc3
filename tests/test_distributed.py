import csv

import pytest
import torch
from torchmetrics import MetricCollection

from lightning_geom import functional, measure, metrics
from lightning_geom.reporting import load_run
from tests import models as m
from tests.launching import run_on_two_ranks
from tests.models import monitor, steps
from tests.reference import assert_same_scalars
from tests.test_metrics import floats, sample
from tests.two_ranks import READINGS, SIZE, STRATEGIES, Model, audited, data, readings

pytestmark = [pytest.mark.slow, pytest.mark.timeout(660)]
every_strategy = pytest.mark.parametrize("name", STRATEGIES)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def ranks(folder):
    return run_on_two_ranks("tests.two_ranks", folder)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    callback = monitor(random_baseline=True, dirpath=tmp_path_factory.mktemp("alone"))
    m.make_trainer(callback).validate(Model(), data(), verbose=False)
    return callback


@every_strategy
@pytest.mark.parametrize("scenario", ["monitored", "step only", "stream"])
def test_two_ranks_give_the_numbers_of_one(ranks, alone, name, scenario):
    for results in ranks:
        found = results[name, scenario]
        assert found["world_size"] == 2 and found["history"][0].samples == SIZE
        assert_same_scalars(found["history"][0], alone.history[0])
        assert_same_scalars(found["baseline"], alone.baseline)
        assert "geom_scale/net.relu2" in found["keys"]


@every_strategy
@pytest.mark.parametrize("scenario", [("monitored",), ("step only",), ("fault", 0), ("fault", 1)])
def test_training_is_untouched(ranks, name, scenario):
    for results in ranks:
        for part in ("weights", "generator"):
            assert results[(name, *scenario)][part] == results[name, "bare"][part]


@every_strategy
@pytest.mark.parametrize("failing", [0, 1])
def test_a_failure_on_one_rank_is_one_warning(ranks, name, failing):
    first, second = (results[name, "fault", failing] for results in ranks)
    assert len(first["warnings"]) == 1 and "out of memory" in first["warnings"][0] and not second["warnings"]
    assert [s.step for s in first["history"]] == [s.step for s in second["history"]] == [0, 8]


@every_strategy
def test_ranks_share_the_pass_and_one_writes(ranks, folder, name):
    passes = 3 + 1 + 1  # Snapshots, baseline and scan.
    # For the new BatchNorm's statistics the whole probe is read at step 0 and for the baseline: by all, if sharded.
    whole = [2 * SIZE, 0 if name == "ddp" else 2 * SIZE]
    shares = [results[name, "monitored"]["rows"] - rows for results, rows in zip(ranks, whole, strict=True)]
    if name != "ddp":  # A sharded pass cannot stop at the input, so both looks at the training batches run the layers.
        shares[0] -= 2 * (SIZE + 1) // 2
    assert sum(shares) == passes * SIZE and max(shares) < 0.7 * passes * SIZE
    assert (folder / "rank0" / name / "scalars.csv").exists() and not (folder / "rank1").exists()


def test_each_rank_holds_and_computes_its_own_layers(ranks):
    first, second = (results["shared geometry"] for results in ranks)
    assert (first["held"], second["held"]) == (["input", "net.relu1"], ["input", "net.relu2"])
    assert (first["widths"], second["widths"]) == ({8, 40}, {36})
    assert first["last"].scalars == second["last"].scalars and first["last"].scalars["net.relu2"]["cka_to_start"] < 1
    (warning,) = first["warnings"]
    assert "The metric Witness failed: ValueError: too narrow" in warning and not second["warnings"]


def test_ddp_uses_the_first_ranks_statistics_and_scans_exactly(ranks, folder):
    model, found = Model().eval(), ranks[0]["ddp", "monitored"]
    assert found["weights"] != ranks[1]["ddp", "monitored"]["weights"]
    for tensor, values in zip([*model.parameters(), *model.buffers()], found["weights"], strict=True):
        tensor.data = torch.tensor(values, dtype=tensor.dtype).view_as(tensor)
    x, y = m.vectors(SIZE)
    expected = measure(model, (x, y), metrics=["scale", "boundary_margin"]).scalars["net.relu2"]
    assert {name: found["history"][-1].scalars["net.relu2"][name] for name in expected} == pytest.approx(
        expected, abs=1e-5
    )
    with (folder / "rank0/ddp/boundary_points.csv").open() as file:
        scores = {int(row["index"]): float(row["score"]) for row in csv.DictReader(file)}
    assert scores == pytest.approx(dict(enumerate(functional.boundary_scores(model.net[:6](x), y).tolist())), rel=1e-5)


def test_a_plain_loop_on_two_ranks_gives_the_callbacks_history(ranks, folder):
    for results in ranks:
        callback, loop = results["loops"]["callback"], results["loops"]["ddp"]["history"]
        assert [s.step for s in loop] == [s.step for s in callback] == [0, 4, 8]
        for ours, theirs in zip(loop, callback, strict=True):
            assert_same_scalars(ours, theirs)
    assert_same_scalars(ranks[0]["loops"]["ddp"]["alone"], callback[0])
    assert steps(load_run(folder / "rank0/loop")) == [0, 4, 8]


def test_metrics_alone_with_uneven_and_empty_ranks(ranks):
    expected = floats(MetricCollection([getattr(metrics, kind)() for kind in metrics.__all__])(*sample()))
    for results in ranks:
        assert len(results["metrics"]) == 3
        for found in results["metrics"].values():
            assert floats(found) == pytest.approx(expected, rel=1e-5, abs=1e-6)


def test_a_watched_key_and_a_refusal(ranks, folder):
    assert len(list((folder / "saved").glob("*.ckpt"))) == 1
    assert all("ModelParallelStrategy with tensor parallelism" in results["tensor parallel"] for results in ranks)


class CheckedWorld(Model):
    def on_train_start(self):
        assert torch.distributed.get_world_size() == 2


def test_ddp_spawn_returns_the_history(alone):
    callback = monitor()
    m.make_trainer(callback, strategy="ddp_spawn", devices=2).fit(CheckedWorld(), data())
    assert steps(callback) == [0, 4, 8] and (callback.dirpath / "scalars.csv").exists()
    assert_same_scalars(callback.history[0], alone.history[0])


@pytest.mark.parametrize("name", READINGS)
def test_tokens_targets_and_partners_are_those_of_one_process(ranks, name):
    alone = readings(name, lambda model: model)
    for results in ranks:
        assert_same_scalars(results["readings"][name], alone, 1e-4)


@pytest.mark.parametrize("name", STRATEGIES)
def test_findings_are_the_same_on_every_rank(ranks, name):
    for results in ranks:
        found = results[name, "findings"]
        assert found["kinds"] == [("data_mismatch", "input"), ("not_learning", "net.fc1")] and not found["warnings"]


@every_strategy
def test_stop_on_ends_training_on_every_rank(ranks, name):
    assert [results[name, "stopped"] for results in ranks] == [12, 12]


@every_strategy
def test_a_fault_in_one_ranks_steps_fails_every_rank(ranks, name):
    (text, entries), other = (results[name, "failed"] for results in ranks)
    assert (text, entries) == other and entries == 2 * 10 * 9
    assert text.startswith("bad_targets, step 10") and "from 0 to 255" in text


def test_two_ranks_give_the_audit_of_one(ranks):
    expected = audited(lambda net: net)
    assert sum(expected["is_leak"]) == 1 and sum(expected["is_duplicate"]) == 52 and any(expected["is_label_error"])
    for results in ranks:
        for name, column in expected.items():
            if isinstance(column[0], float):
                column = pytest.approx(column, rel=1e-4, abs=1e-5, nan_ok=True)
            assert results["audit"][name] == column, name
