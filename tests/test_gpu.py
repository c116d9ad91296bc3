"""The geometry and the pass on each device, real or pretended."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard

from lightning_geom import GeometryWarning, Tracker, functional, measure, metrics
from lightning_geom.runtime.batches import Batch
from tests import models as m
from tests import reference
from tests.contract import Setup, check_contract, outcome, train_only
from tests.models import monitor
from tests.reference import assert_same_scalars
from tests.test_faults import faulty
from tests.test_functional import HARD
from tests.test_metrics import KINDS, floats, sample
from tests.test_setups import SETUPS
from tests.test_stacks import CASES


def real_cuda(test):
    """For what a pretended device cannot run: compiled kernels, a real allocator, and NCCL."""
    return pytest.mark.gpu(pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a real CUDA device")(test))


def computed_on(device):
    return "cpu" if device == "mps" else device  # MPS has no float64.


@pytest.fixture
def tf32():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("kind", HARD)
def test_geometry_is_exact_under_tf32_and_autocast(kind, tf32, device):
    x = HARD[kind](80, 200)
    with torch.autocast(device):
        distances, angles = functional.pairwise_distances(x.to(device)), functional.pairwise_angles(x.to(device))
    assert distances.device.type == angles.device.type == computed_on(device)
    np.testing.assert_allclose(distances.cpu(), reference.distances(reference.rows(x)), rtol=1e-5)
    np.testing.assert_allclose(angles.cpu(), reference.angles(reference.rows(x)), rtol=1e-5, atol=1e-12)


@pytest.mark.parametrize("count", [500, 9000])
@pytest.mark.parametrize("kind", KINDS)
def test_metrics_agree_with_the_cpu(kind, count, tf32, device):
    found = kind().to(device)(*(part.to(device) for part in sample(count)))
    assert all(value.device.type == computed_on(device) for value in found.values())
    assert floats(found) == pytest.approx(floats(kind()(*sample(count))), rel=1e-5, abs=1e-5)


def test_the_sketch_agrees_with_the_cpu_and_rows_stay_on_the_device(device):
    class OnDevice(metrics.ParticipationRatio):
        def compute(self):
            return {"on_device": torch.tensor(float(not self.features[0].is_cpu))}

    net, options = nn.Sequential(nn.Linear(8, 20_000), nn.ReLU()), {"metrics": ["default", OnDevice()]}
    expected, found = measure(net, m.vectors(), **options), measure(net.to(device), m.vectors(), **options)
    assert (expected.scalars["1"].pop("on_device"), found.scalars["1"].pop("on_device")) == (
        0,
        computed_on(device) != "cpu",
    )
    assert found.sketched == ["1"] and found.scalars["1"] == pytest.approx(
        expected.scalars["1"], rel=1e-4, abs=1e-5, nan_ok=True
    )


def test_an_lstm_with_dropout(device):
    def model():
        found = m.SequenceFirst()
        found.net = nn.LSTM(2, 10, num_layers=2, dropout=0.5)
        return found

    setup = replace(
        SETUPS["sequence-first GRU"], model=model, truth=replace(SETUPS["sequence-first GRU"].truth, tolerance=5e-3)
    )
    check_contract(setup, accelerator=device, devices=1)


def test_mean_width_computed_on_the_cpu(device):
    metric, x = metrics.GaussianMeanWidth(compute_on_cpu=True).to(device), sample()[0]
    for part in x.to(device).split(50):
        metric.update(part)
    assert floats(metric.compute()) == pytest.approx(floats(metrics.GaussianMeanWidth()(x)), rel=1e-5)


def test_a_probe_on_the_gpu_travels_through_host_memory(device):
    assert Batch(torch.zeros(9, 2).to(device), 2, [0, 1], 9).compact().data.is_cpu


def test_a_model_that_works_in_place_leaves_the_probe_alone(device):
    net, (x, y) = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(8, 9), nn.Tanh()).to(device), m.vectors()
    for model, place in product((net, m.Plain(net)), ("cpu", device)):
        given = x.to(place, copy=True)
        measure(model, (given, y))
        assert torch.equal(given.cpu(), x)


@pytest.mark.filterwarnings("ignore:NaN or infinite")
@pytest.mark.parametrize("case", CASES)
def test_stacks_agree_with_the_cpu(case, device):
    net, data, options = CASES[case]()
    expected = Tracker(net, data, **options).measure()
    assert_same_scalars(Tracker(net.to(device), data, **options).measure(), expected, 1e-3)


@real_cuda
def test_mixed_float16_and_inductor():
    check_contract(Setup(), accelerator="gpu", devices=1, precision="16-mixed")
    check_contract(Setup(lambda: torch.compile(m.Plain()), pickles=False), accelerator="gpu", devices=1)


@real_cuda
def test_a_real_out_of_memory_error():
    setup = Setup(faulty(lambda x: x.new_empty(1 << 40)), train_only(m.loader))
    with pytest.warns(GeometryWarning, match="out of memory"):
        _, state = outcome(setup, [monitor(strict=False)], accelerator="gpu", devices=1)
    assert state == outcome(setup, [], accelerator="gpu", devices=1)[1]


class Sharded(m.Plain):
    def configure_model(self):
        if self.device_mesh is not None:
            for unit in (self.net.fc1, self.net):
                fully_shard(unit, mesh=self.device_mesh["data_parallel"])


@real_cuda
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize(
    "strategy", [lambda: "ddp", lambda: FSDPStrategy(auto_wrap_policy={nn.Linear}), ModelParallelStrategy]
)
def test_strategies_on_one_gpu(strategy, precision):
    losses = []
    for callbacks in ([], [callback := monitor(random_baseline=True)]):
        torch.manual_seed(0)
        model = Sharded()
        expected = measure(model, m.vectors()).scalars["net.relu2"]["angle_ratio"]
        trainer = m.make_trainer(*callbacks, accelerator="gpu", devices=1, strategy=strategy(), precision=precision)
        try:
            trainer.fit(model, m.loader(), m.loader())
        finally:
            if torch.distributed.is_initialized():
                torch.distributed.destroy_process_group()
        losses.append(float(trainer.callback_metrics["val_loss"]))
    assert losses[0] == losses[1]
    tolerance = 1e-5 if precision == "32-true" else 0.02
    assert callback.history[0].scalars["net.relu2"]["angle_ratio"] == pytest.approx(expected, rel=tolerance)
