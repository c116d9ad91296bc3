import copy
import math

import pytest
import torch
import torchvision
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset
from torchmetrics import Metric

from lightning_geom import GeometryWarning, Tracker, functional, init_gaussian, measure, metrics
from tests import models as m
from tests import reference
from tests.reference import assert_same_scalars

EVERYTHING = ["default", "rankme", "HammingDistortion", "covering_number"]
NEED_OTHER_DATA = ("knn_r2", "retrieval_accuracy", "pair_cosine", "modality_gap")


def convnet():
    return nn.Sequential(
        nn.Conv2d(2, 6, 3), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(54, 40), nn.Tanh()
    )


def images(count=90):
    return torch.randn(count, 2, 8, 8) + 2, torch.arange(count) % 4


@pytest.mark.parametrize("against", ["input", "previous", "1"])
def test_every_quantity_matches_the_reference(against):
    net, (x, y) = convnet(), images()
    # Layer 0 is overwritten in place by layer 1.
    names = ["0", "1", "2", "5"]
    snapshot = measure(net, (x, y), layers=names, metrics=EVERYTHING, reference=against, max_features=None)
    outputs = {"input": x} | {name: net[: int(name) + 1](x) for name in names}
    for previous, name in zip(outputs, names, strict=False):
        if name == against:
            continue
        expected = reference.quantities(outputs[name], outputs[previous if against == "previous" else against], y)
        expected |= {"cka_to_start": math.nan, "mean_width": float(functional.gaussian_mean_width(outputs[name]))}
        expected |= reference.units(reference.rows(outputs[name].movedim(1, -1).flatten(0, -2)))
        if name == snapshot.features_layer:
            expected["linear_accuracy"] = reference.linear_accuracy(reference.rows(outputs[name]), y.numpy())
        expected = {q: value for q, value in expected.items() if q not in NEED_OTHER_DATA}
        found = dict(snapshot.scalars[name])
        reference.assert_mean_width(found, reference.rows(outputs[name]))
        del found["mean_width_stderr"], found["mean_width_normalized"]
        assert found == pytest.approx(expected, rel=1e-5, abs=1e-6, nan_ok=True)
    assert "scale" not in snapshot.scalars["input"] and snapshot.sketched == []
    counts, edges = snapshot.histograms["5"]["angle_ratio"]
    assert counts.sum() == 90 * 89 // 2 and edges[0] < snapshot.scalars["5"]["angle_ratio"] < edges[-1]


def test_undefined_pairs_are_left_out_and_counted():
    x, y = m.vectors(20)
    x[1], x[2], y[19] = x[0], 0, 9
    snapshot = measure(nn.Sequential(nn.Linear(8, 30, bias=False), nn.Tanh()), (x, y))
    skipped = snapshot.skipped["1"]
    assert (skipped["euclidean_ratio"], skipped["angle_ratio"], skipped["angle_distortion"]) == (1, 20, 19)
    assert (skipped["farthest_intra_euclidean"], skipped["knn_accuracy"]) == (1, 1)
    assert [name for name, value in snapshot.scalars["1"].items() if not math.isfinite(value)] == ["cka_to_start"]


def test_the_probe_does_not_depend_on_how_the_data_come():
    net, data = m.mlp(), m.vectors(500)
    first = measure(net, data, probe_size=60)
    for same in (TensorDataset(*data), m.loader(data, 7, shuffle=True), {"x": data[0], "label": data[1]}):
        assert_same_scalars(first, measure(net, same, probe_size=60))
    for labels in (F.one_hot(data[1]), [f"c{k}" for k in data[1]], data[1][:, None] * 1000 - 7, data[1].numpy()):
        assert_same_scalars(first, measure(net, (data[0], labels), probe_size=60))
    assert first.samples == 60 and first.skipped["relu1"]["closest_inter_euclidean"] == 0
    assert measure(net, data, probe_size=60, seed=1).scalars != first.scalars
    assert measure(net, m.loader(m.Stream()), probe_size=30).samples == 30


@pytest.mark.parametrize("listed", [False, True])
def test_many_classes_get_several_members(listed):
    data = TensorDataset(*m.vectors(3000, classes=500))
    if listed:
        data.targets = data.tensors[1]
    snapshot = measure(m.mlp(), data, probe_size=128)
    assert snapshot.samples == 128 and snapshot.skipped["relu1"]["farthest_intra_euclidean"] <= 1


@pytest.mark.parametrize(
    "target", [torch.rand(48), torch.zeros(48), torch.randint(3, (48, 5)), torch.ones(48, 2, 2).long()]
)
def test_other_targets_are_not_classes(target):
    assert "knn_accuracy" not in measure(m.mlp(), (m.vectors()[0], target)).scalars["relu1"]


def test_unclear_labels_are_not_guessed():
    net, (x, y) = m.mlp(), m.vectors()
    expected = measure(net, (x, y))
    assert_same_scalars(expected, measure(net, (x, torch.arange(48), y)))
    with pytest.warns(GeometryWarning, match=r"batch\[1\] and batch\[2\].*label_fn"):
        assert "knn_accuracy" not in measure(net, (x, torch.arange(48) % 2, y)).scalars["relu1"]
    assert_same_scalars(expected, measure(net, (x, torch.arange(48) % 2, y), label_fn=lambda batch: batch[2]))


def test_automatic_layers_of_a_resnet():
    snapshot = measure(torchvision.models.resnet18(), torch.randn(8, 3, 32, 32), metrics=["mean_width"])
    layers = list(snapshot.scalars)
    assert (len(layers), layers[1], layers[-1], snapshot.features_layer) == (20, "relu", "avgpool", "avgpool")
    assert {f"layer{stage}.{block}" for stage in range(1, 5) for block in (0, 1)} <= set(layers)
    assert snapshot.sketched == ["relu"] and "layer4.1" in layers and "layer4.1.relu-2" not in layers


def test_functional_activations_and_layer_selectors():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.block, self.hidden, self.head = m.ResidualBlock(), nn.Linear(8, 9), nn.Linear(9, 2)

        def forward(self, x):
            return self.head(F.elu(self.hidden(self.block(x))))

    net, x = Net(), m.vectors()[0]

    def layers(selection):
        return list(measure(net, x, layers=selection).scalars)[1:]

    assert layers(None) == ["block.relu", "block", "hidden.activation"]
    assert layers("block.relu") == layers(nn.ReLU) == ["block.relu", "block.relu-2"]
    assert layers(["h*", "block.relu-2"]) == ["block.relu-2", "hidden", "hidden.activation", "head"]
    width = functional.gaussian_mean_width(F.elu(net.hidden(net.block(x))))
    for name in ("hidden.activation", "head.input"):
        assert measure(net, x, layers=name).scalars[name]["mean_width"] == pytest.approx(float(width), rel=1e-5)


@pytest.mark.parametrize("kind", [m.Transformer, m.Packed])
def test_padding_and_batch_size_do_not_change_the_numbers(kind):
    model = kind()
    expected = measure(model, m.loader(**m.texts()))
    assert_same_scalars(expected, measure(model, m.loader(**m.texts(length=20), batch_size=5)))
    if kind is m.Transformer:
        assert_same_scalars(expected, measure(model, m.loader(**m.texts("left", 11))))


@pytest.mark.parametrize(("pooling", "token"), [("first_token", 0), ("last_token", -1), (None, slice(None))])
def test_token_pooling_reads_real_tokens(pooling, token):
    model, texts = m.Transformer(batch_first=False), m.texts("left")
    found = measure(model, m.loader(**texts), layers="embed", pooling=pooling).scalars["embed"]
    tokens = [model.embed(ids[ids > 0])[token] for ids in texts["collate_fn"](texts["data"])["input_ids"]]
    rows = torch.stack([part.reshape(-1, 12).mean(0) for part in tokens])
    assert found["mean_width"] == pytest.approx(float(functional.gaussian_mean_width(rows)), rel=1e-5)


@pytest.mark.parametrize("pooling", ["spatial_mean", lambda x: x.mean((2, 3))])
def test_spatial_pooling(pooling):
    net, (x, y) = convnet(), images()
    expected = reference.quantities(net[:2](x).mean((2, 3)), x, y)["scale"]
    assert measure(net, (x, y), layers="1", pooling=pooling).scalars["1"]["scale"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("width", [2047, 2048])
def test_the_sketch_is_close_and_the_same_for_any_batching(width):
    net = nn.Sequential(nn.Conv2d(2, 32, 3, padding=1), nn.ReLU())
    data = F.interpolate(torch.randn(60, 2, 2, 2), 32), torch.arange(60) % 3
    exact, sketched = (measure(net, data, max_features=k, metrics=EVERYTHING) for k in (None, width))
    assert "1" in sketched.sketched
    for name in ("scale", "angle_ratio", "farthest_intra_euclidean", "closest_inter_euclidean"):
        assert sketched.scalars["1"][name] == pytest.approx(exact.scalars["1"][name], rel=0.04)
        assert sketched.scalars["1"][name] != exact.scalars["1"][name]
    assert sketched.scalars["1"]["hamming_distortion"] == exact.scalars["1"]["hamming_distortion"]
    in_hook = measure(net, m.loader(data, 7), max_features=width).scalars["1"]
    assert in_hook == pytest.approx({name: sketched.scalars["1"][name] for name in in_hook}, rel=1e-5, nan_ok=True)


@pytest.mark.parametrize("entries", [9, 14, 41, 42, 43, 56, 59, 300])
def test_the_sketch_adds_each_entry_to_one_bucket_with_one_sign(entries):
    x = torch.cat([torch.eye(entries), torch.randn(5, entries)]).double()
    rows = Tracker(nn.Sequential(nn.Identity()), x, layers="0", max_features=8).capture()["0"]
    matrix, buckets = rows[:entries], rows[:entries].abs().argmax(1)
    assert torch.equal(matrix.abs(), F.one_hot(buckets, 8).to(matrix))
    assert matrix.min() == -1 and matrix.max() == 1
    torch.testing.assert_close(rows[entries:], x[entries:].to(matrix) @ matrix)
    loads = buckets.unique(return_counts=True)[1]
    assert len(loads) >= 7 and loads.max() - loads.min() <= 1
    # Neighbours in a map lie a power of two apart, and are too alike to share a bucket.
    assert all((buckets[gap:] != buckets[:-gap]).all() for gap in (1, 2, 4, 8, 16, 32))


class MeanNorm(Metric):
    def __init__(self):
        super().__init__()
        self.add_state("total", torch.tensor(0.0), "sum")

    def update(self, features, reference=None, labels=None, indices=None):
        self.total += features.norm(dim=1).mean()
        features.mul_(torch.rand(()))

    def compute(self):
        return self.total


def test_a_users_metric_plugs_in():
    net, (x, y) = m.settled(m.mlp()), m.vectors()
    state = torch.get_rng_state()
    found = measure(net, (x, y), metrics=[MeanNorm(), metrics.GaussianMeanWidth(64, seed=3)]).scalars["relu1"]
    assert found["mean_norm"] == pytest.approx(net[:3](x).norm(dim=1).mean().item())
    assert found["mean_width"] == pytest.approx(float(functional.gaussian_mean_width(net[:3](x), 64, 3)), rel=1e-5)
    assert torch.equal(state, torch.get_rng_state())


def test_gaussian_initialisation():
    net = nn.Sequential(nn.Conv2d(30, 40, 5), nn.BatchNorm2d(40), nn.Linear(300, 200))
    net[1].running_mean += 1
    net[1].weight.data += 1
    other = copy.deepcopy(net)
    init_gaussian(net, gain=2)
    init_gaussian(other, gain=2, seed=1)
    assert net[0].weight.var().item() == pytest.approx(2 / (40 * 25), rel=0.04)
    assert net[2].weight.var().item() == pytest.approx(2 / 200, rel=0.04)
    assert not net[0].bias.any() and not net[1].running_mean.any() and (net[1].weight == 1).all()
    assert not torch.equal(net[2].weight, other[2].weight)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": ["relu3"]}, "Unknown layer 'relu3'. The nearest are: relu"),
        ({"layers": ["transformer"]}, "Unknown layer 'transformer'. There are: output, fc1"),
        ({"layers": nn.GELU}, "Unknown layer class 'GELU'"),
        ({"layers": "relu1-2"}, "did not run"),
        ({"reference": "relu_1"}, "`reference`.*relu1"),
        ({"probe_sise": 3}, "Unknown option 'probe_sise'. The nearest are: probe_size"),
        ({"metrics": ["angle_ration"]}, "The nearest are: angle_ratio"),
        ({"pooling": "first"}, "first_token"),
        ({"probe_size": 0}, "at least 2"),
        ({"max_memory_gib": 1e-5}, "limit of 1e-05 GiB.*probe_size.*max_features"),
        ({"label_fn": lambda batch: batch[0].long()}, r"label_fn.*int64 of shape \(48, 8\).*points"),
        ({"data": (torch.randn(10, 8), torch.zeros(9).long())}, r"\(10, 8\).*\(9,\)"),
        ({"data": torch.randn(10, 7)}, "forward_fn"),
        ({"data": list(m.loader())}, "Wrap samples in a DataLoader"),
        ({"data": torch.randn(1, 8)}, "at least 2 samples"),
        ({"model": nn.Sequential(nn.LazyLinear(3))}, "no weights yet"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        measure(**{"model": m.mlp(), "data": m.vectors()} | options)


def test_sizes_that_vary_need_pooling():
    net = nn.Sequential(nn.Conv1d(2, 40, 1), nn.ReLU())
    batches = [torch.randn(4, 2, length) for length in (5, 6, 7)]
    with pytest.raises(ValueError, match="pooling"):
        measure(net, iter(batches))
    assert measure(net, iter(batches), pooling="spatial_mean").samples == 12


def test_a_step_keeps_equal_tensors_apart():
    class LanguageModel(m.NoForward):
        def loss(self, batch):
            return self.net(batch["input_ids"]).sum()

    ids = torch.randint(1, 9, (20, 4))
    labels = torch.where(torch.arange(20)[:, None] < 3, ids, -100)
    net = nn.Sequential(nn.Embedding(9, 6), nn.Tanh())
    found = measure(LanguageModel(net), {"labels": labels, "input_ids": ids}).scalars["net.1"]
    assert found == measure(net, ids).scalars["1"]
