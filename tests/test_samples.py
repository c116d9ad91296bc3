"""Samples that are not one entry of one axis or one item of the data set, and integers that are no classes."""

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader as GraphLoader
from torch_geometric.nn import SAGEConv, global_mean_pool

from lightning_geom import GeometryMonitor, GeometryWarning, Tracker, measure
from tests import models as m
from tests.contract import Setup, both, check_contract, train_only
from tests.models import loader, monitor, vectors
from tests.oracle import Truth


class Graphs(m.NoForward):
    def __init__(self):
        super().__init__(SAGEConv(8, 10))
        self.act, self.head = nn.Tanh(), nn.Linear(10, 3)

    def loss(self, graphs):
        nodes = self.act(self.net(graphs.x, graphs.edge_index))
        return F.cross_entropy(self.head(global_mean_pool(nodes, graphs.batch)), graphs.y)


class Nodes(Graphs):
    def loss(self, graph):
        return F.cross_entropy(self.head(self.act(self.net(graph.x, graph.edge_index))), graph.y)


def graph(nodes, seed, **labels):
    edges = torch.randint(nodes, (2, 2 * nodes), generator=torch.Generator().manual_seed(seed))
    return Data(x=vectors(nodes, seed)[0], edge_index=edges, **labels)


def graphs():
    return GraphLoader([graph(4 + k % 5, k, y=torch.tensor([k % 3])) for k in range(48)], 12)


def by_graph(tensor, batch):
    return global_mean_pool(tensor, batch.batch) if len(tensor) == batch.num_nodes else tensor


class Crops(m.Plain):
    def forward(self, crops):
        return self.net(torch.cat(crops))

    def loss(self, batch):
        return self(batch[0]).unflatten(0, (3, -1)).var(0).mean()


def crops():
    return loader([([x, x.flip(0), x.exp()], y) for x, y in zip(*vectors(), strict=True)])


def several_per_item():
    x, y = vectors()
    items = list(zip(x.split(3), y.split(3), strict=True))
    return loader(items, 4, collate_fn=lambda items: [torch.cat(part) for part in zip(*items, strict=True)])


class Keyed(m.Plain):
    def loss(self, batch):
        return super().loss((batch["x"], batch["label"]))


def table():
    return DataLoader(TensorDict(dict(zip(("x", "label"), vectors(), strict=True)), [48]), 12, collate_fn=lambda b: b)


class Transcribes(m.Plain):
    def loss(self, batch):
        x, text, lengths = batch
        frames = self(x).log_softmax(1).expand(6, -1, -1)
        return F.ctc_loss(frames, text, torch.full_like(lengths, 6), lengths)


def transcripts():
    return vectors()[0], torch.tensor([1, 2, 1]).repeat(48, 1), 1 + torch.arange(48) % 3


class Counts(m.Plain):
    def loss(self, batch):
        return F.l1_loss(self(batch[0])[:, 0], batch[1].float())


BY_Y = {"labels": lambda batch: batch.y}
SETUPS = {
    "graphs": Setup(Graphs, train_only(graphs), ("act", "head.input", "head"), truth=Truth(pool=by_graph, **BY_Y)),
    "nodes of one graph": Setup(
        Nodes,
        train_only(lambda: GraphLoader([graph(48, 0, y=torch.arange(48) % 3)])),
        ("act",),
        scans=False,
        truth=Truth(**BY_Y),
    ),
    "joined crops": Setup(Crops, train_only(crops), truth=Truth(pool=lambda x, batch: x[: len(batch[1])])),
    "several samples per item": Setup(data=train_only(several_per_item), scans=False),
    "TensorDict": Setup(Keyed, train_only(table), truth=Truth(labels=lambda batch: batch["label"])),
    "lengths of transcripts": Setup(Transcribes, both(data=transcripts()), labelled=False),
    "integer regression": Setup(Counts, both(data=vectors(classes=6)), labelled=False),
}


@pytest.mark.parametrize("name", SETUPS)
def test_samples_and_labels_are_found(name):
    check_contract(SETUPS[name])


def test_a_graph_convolution_is_shown_after_an_activation_that_has_no_module():
    class Functional(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = SAGEConv(8, 10), SAGEConv(10, 3)

        def forward(self, x, edge_index):
            return self.second(self.first(x, edge_index).relu(), edge_index)

    assert {"input", "first.activation"} == set(measure(Functional(), GraphLoader([graph(48, 0)])).scalars)


def test_real_samples_are_found_beside_generated_ones():
    class Joins(m.GAN):
        def training_step(self, batch):
            return self.critic(torch.cat([self(torch.randn(len(batch[0]), 5)), batch[0]])).mean()

    model, (x, y) = Joins(), vectors()
    rows = Tracker(model, (x, y)).capture()
    assert list(rows) == ["input", "critic.1"] and rows["input"].equal(x)
    torch.testing.assert_close(rows["critic.1"], model.critic[:2](x).detach())


def test_the_main_view_is_measured_whichever_runs_first():
    class Ranks(m.Plain):
        def loss(self, batch):
            return (self(batch["negative"]) - self(batch["x"])).mean()

    x, y = vectors()
    tracker = Tracker(Ranks(), {"x": x, "negative": x.flip(0), "label": y})
    assert tracker.capture()["input"].equal(x) and "from batch['x']" in str(tracker)


def test_a_tensordict_is_a_batch():
    model, data = Keyed(), table().dataset
    assert measure(model, data).scalars == measure(m.Plain(model.net), vectors()).scalars


class Sorts(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = m.mlp()

    def forward(self, x):
        order = x[:, 0].argsort()
        return self.net(x[order])[order.argsort()]


def test_a_model_that_sorts_its_batch_is_run_one_sample_at_a_time():
    model, (x, y) = m.settled(Sorts()), vectors()
    torch.testing.assert_close(Tracker(model, (x, y)).capture()["net.relu2"], model.net[:6](x).detach())
    with pytest.warns(GeometryWarning, match="net.relu1.*cannot be measured: the model reorders"):
        assert "net.relu2" not in measure(model, iter(loader())).scalars


def test_integers_that_look_like_numbers_are_not_classes_unless_named():
    x, target = vectors(142)[0], torch.randint(25, 346, (142,))
    with pytest.warns(GeometryWarning, match="looks like a number to predict.*`label_fn`"):
        assert "knn_accuracy" not in measure(m.mlp(), (x, target)).scalars["relu1"]
    with pytest.warns(GeometryWarning, match="looks like a number to predict"):
        measure(m.mlp(1), (x, torch.arange(142) % 30))
    assert "knn_accuracy" in measure(m.mlp(), (x, target), label_fn=lambda batch: batch[1]).scalars["relu1"]
    assert "knn_accuracy" in measure(m.Plain(m.mlp(346)), (x, target)).scalars["net.relu1"]


def test_a_probe_of_one_class_has_no_class_quantities_and_the_advice_works():
    sorted_stream, callback = loader(m.Stream()), monitor(probe_size=12)
    with pytest.warns(GeometryWarning, match="holds one class, 0.*pass a `probe`"):
        m.make_trainer(callback).fit(m.Plain(), sorted_stream)
    assert "knn_accuracy" not in callback.history[-1].scalars["net.relu2"]
    advised = monitor(probe_size=12, probe=vectors())
    m.make_trainer(advised).fit(m.Plain(), sorted_stream)
    assert "knn_accuracy" in advised.history[-1].scalars["net.relu2"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"probe": "val"}, "'train', 'validation', a batch"),
        ({"probe": 512}, "`probe` must be a batch.*got int"),
        ({"probe": m.Hooks()}, "got Hooks"),
        ({"probe": loader}, "got function"),
        ({"probe": list(loader())}, "Wrap samples in a DataLoader"),
        ({"probe": (torch.zeros(5, 8), torch.zeros(4).long())}, "one label per sample"),
        ({"extra_probes": ["train"]}, "must map names to data"),
        ({"extra_probes": {"a/b": "train"}}, "part of keys and of a path"),
        ({"extra_probes": {"old": None}}, r"`extra_probes\['old'\]` must be a batch"),
    ],
)
def test_a_probe_of_the_wrong_kind_is_refused_at_once(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        GeometryMonitor(**options)
