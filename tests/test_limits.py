"""Memory limits, batch sizes, and draws that do not grow with the data."""

import itertools
import math
import re
import tracemalloc

import pytest
import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset

from lightning_geom import BoundaryScan, GeometryWarning, Tracker, measure
from lightning_geom.functional._arithmetic import seeded
from lightning_geom.probing.samples import sources
from lightning_geom.probing.samples.samplers import shuffled
from tests import models as m
from tests.models import loader, make_trainer, monitor, steps, vectors
from tests.pretended import pretended
from tests.reference import assert_same_scalars


class Virtual(Dataset):
    def __init__(self, length, classes=3, width=8):
        self.length, self.classes, self.width = length, classes, width
        self.read = itertools.count()

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        next(self.read)
        return torch.randn(self.width), index % self.classes


@pytest.mark.parametrize("total", [1, 7, 5000, 60_000])
def test_the_order_is_that_of_earlier_runs(total):
    assert list(shuffled(total, 3)) == torch.randperm(total, generator=seeded("probe", 3)).tolist()


def test_a_draw_from_a_vast_set_is_small_and_even():
    measure(m.mlp(), vectors())
    tracemalloc.start()
    snapshot = measure(m.mlp(), Virtual(10**12, 1000), probe_size=256)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert snapshot.samples == 256 and peak < 20e6
    assert sum(position > 5 * 10**11 for position in itertools.islice(shuffled(10**12, 0), 1000)) == pytest.approx(
        500, abs=60
    )


def test_class_mates_take_few_reads():
    data = Virtual(100_000, 250)
    assert measure(m.mlp(), data, probe_size=256).skipped["relu1"]["farthest_intra_euclidean"] == 0
    assert next(data.read) < 6 * 256


def test_a_long_draw_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr(sources, "_PROGRESS_AFTER_SECONDS", 0)
    measure(m.mlp(), Virtual(100))
    assert "reading samples" in capsys.readouterr().err


def test_a_probe_that_is_too_large_is_refused_after_one_batch():
    data = Virtual(10_000, width=100_000)
    with pytest.raises(ValueError, match=r"need 0\.38\d GiB.*smaller `probe_size`"):
        measure(nn.Sequential(nn.Tanh()), data, max_memory_gib=0.1)
    assert next(data.read) < 100


def sizes_of(net):
    sizes = []
    net.register_forward_pre_hook(m.spy(lambda module, args: None if module.training else sizes.append(len(args[0]))))
    return sizes


@pytest.mark.parametrize("size", [1, 2, 5])
@pytest.mark.parametrize("probe", [vectors(), TensorDataset(*vectors()), m.Stream()])
def test_no_batch_is_larger_than_the_users(size, probe):
    model = m.Plain(nn.Sequential(nn.Linear(8, 9), nn.Tanh(), nn.Linear(9, 3)))
    sizes, scan = sizes_of(model.net), BoundaryScan(data=vectors(), strict=True, report=False)
    make_trainer(callback := monitor(probe=probe), scan, max_steps=1).fit(model, loader(batch_size=size))
    assert max(sizes) == size and callback.history[0].samples == 48


def test_batches_shrink_until_the_pass_fits():
    net = nn.Sequential(nn.Linear(8, 100_000), nn.Linear(100_000, 9), nn.Tanh())
    expected, sizes = measure(net, vectors()), sizes_of(net)
    assert_same_scalars(measure(net, vectors(), max_memory_gib=0.01), expected, 1e-4)
    assert max(sizes) == 7  # Eight would fit, at three tensors of 400 kB for each, but the rows need room too.


class Attends(nn.Module):
    """Its largest tensor is no module's input or output."""

    def __init__(self, mib_per_sample):
        super().__init__()
        self.copies = mib_per_sample * 2**20 // 32

    def forward(self, x):
        return x[:, :, None].expand(-1, -1, self.copies).sin().mean(2)


class Centres(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


@pytest.mark.filterwarnings("ignore:.*depends on the other samples")
@pytest.mark.parametrize(
    ("first", "data", "size"),
    [
        (nn.Identity(), vectors(300), 300),
        (nn.Identity(), TensorDataset(*vectors(300)), 60),
        (Attends(3), TensorDataset(*vectors(300)), 5),  # Five fit in 16 MiB.
        (nn.Identity(), loader(vectors(300), 10), 10),
        (Attends(6), vectors(300), 4),  # Two would, but four is the least.
        (Centres(), vectors(300), 60),
    ],
)
def test_without_a_loader_the_batch_size_follows_from_the_memory_of_the_pass(first, data, size):
    sizes = sizes_of(net := nn.Sequential(first, nn.Linear(8, 9), nn.Tanh()))
    found = measure(net, data)
    assert max(sizes) == size
    assert_same_scalars(found, measure(net, loader(vectors(300), 60)), 1e-4)


def test_a_copy_of_the_weights_counts():
    model = m.Plain()
    model.table = nn.Parameter(torch.zeros(2**22), requires_grad=False)
    callback = monitor(strict=False, random_baseline=True, max_memory_gib=0.01)
    with pytest.warns(GeometryWarning, match="random baseline failed.*`random_baseline=False`"):
        make_trainer(callback).fit(model, loader())
    assert steps(callback) == [0, 4, 8] and callback.baseline is None


def test_a_large_buffer_is_not_copied():
    net, addresses = m.mlp(), set()
    net.register_buffer("table", torch.zeros(2**21))
    net.register_forward_pre_hook(m.spy(lambda module, _: addresses.add(module.table.data_ptr())))
    measure(net, vectors())
    assert addresses == {net.table.data_ptr()}


@pytest.mark.parametrize(
    ("model", "data", "options", "message"),
    [
        (m.Plain, vectors(), {"max_memory_gib": 1e-6}, "narrower `layer`"),
        (m.Autoencoder, vectors()[:1], {}, "no class labels"),
    ],
)
def test_a_scan_refuses_before_training(model, data, options, message):
    trainer = make_trainer(BoundaryScan(strict=True, **options))
    with pytest.raises(ValueError, match=message):
        trainer.fit(model(), loader(data))
    assert trainer.global_step == 0


class LanguageModel(m.NoForward):
    def __init__(self):
        super().__init__(nn.Sequential(nn.Embedding(50_000, 8), nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 50_000)))

    def loss(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]).flatten(0, 1), batch[1].flatten())


@pytest.mark.slow
def test_trial_passes_do_not_compute_logits_that_exceed_the_limit():
    model, ids = LanguageModel(), torch.randint(5, (8, 128))
    data, options = loader((ids, ids.roll(-1, 1)), 4), {"points": "tokens", "probe_size": 64}
    expected = measure(model, data, **options)
    with pretended("cuda", capacity=2**34) as device:
        Tracker(model.cuda(), data, **options).capture()
    with torch.profiler.profile(profile_memory=True) as profile:
        found = measure(model.cpu(), data, max_memory_gib=0.05, **options)
    # The logits of a trial take 77 MB.
    assert device.peak > 70e6 and max(event.self_cpu_memory_usage for event in profile.events()) < 17e6
    assert "knn_accuracy" in found.scalars["net.2"]
    assert_same_scalars(found, expected, 1e-5)
    with pytest.raises(ValueError, match=r"up to net.3 would need more than the 0.05 GiB.*Name `layers`"):
        measure(model, data, layers="net.3", max_memory_gib=0.05)


def test_the_reference_of_cka_counts_towards_the_limit():
    net = nn.Sequential(nn.Linear(8, 300), *(nn.Tanh() for _ in range(15)))

    def needed(metrics):
        with pytest.raises(ValueError, match="would need") as caught:
            Tracker(net, vectors(512), metrics=metrics, max_memory_gib=0.01).measure()
        return float(re.search(r"need ([\d.]+) GiB", str(caught.value))[1]) * 2**30

    tracker = Tracker(net, vectors(512), metrics="cka_to_start")
    tracker.measure()
    # The limit allows for single precision, which a layer with an outlier keeps.
    stored = sum(4 * math.prod(layer["shape"]) for layer in tracker.state_dict()["sealed_start"].values())
    assert 2 * stored < needed("cka_to_start") - needed("scale") < 2.6 * stored
