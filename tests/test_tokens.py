"""`points="tokens"`. Each row is found again in what plain hooks saw, by its value alone."""

from collections import Counter, OrderedDict

import numpy as np
import pytest
import timm
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader as GraphLoader
from torch_geometric.nn import SAGEConv

from lightning_geom import GeometryWarning, Tracker, measure
from tests import models as m
from tests import reference
from tests.contract import Setup, outcome
from tests.models import monitor
from tests.oracle import watch
from tests.reference import assert_same_scalars


def located(rows, tokens):
    """For each row, its index along the leading axes of `tokens`."""
    distances = torch.cdist(rows.double(), tokens.flatten(0, -2).double())
    assert distances.amin(1).max() < 1e-4
    return torch.unravel_index(distances.argmin(1), tokens.shape[:-1])


def check_classes(values, rows, inputs, labels):
    expected = reference.quantities(rows, inputs, labels)
    names = ("knn_accuracy", "closest_inter_euclidean", "boundary_margin_lift", "mean_cosine", "participation_ratio")
    assert {q: values[q] for q in names} == pytest.approx({q: expected[q] for q in names}, rel=1e-4)


def tagged(side="right", length=None):
    """Each token has a tag, but every fifth id is ignored, as is padding."""
    data = m.texts(side, length)

    def collate(indices):
        batch = data["collate_fn"](indices)
        return batch | {"labels": (batch["input_ids"] % 3).masked_fill(batch["input_ids"] % 5 == 0, -100)}

    return data | {"collate_fn": collate}


class Tagger(m.Transformer):
    def forward(self, input_ids, attention_mask):
        x = self.embed(input_ids if self.batch_first else input_ids.T)
        x = self.net(x, src_key_padding_mask=attention_mask == 0)
        return self.head(x if self.batch_first else x.transpose(0, 1))

    def loss(self, batch):
        return F.cross_entropy(self(batch["input_ids"], batch["attention_mask"]).transpose(1, 2), batch["labels"])


def distinct(count=24, length=9):
    """Texts in which no id occurs twice, so that each token can be told from the others."""
    ids = 1 + torch.randperm(count * length).view(count, length)
    mask = torch.arange(length) < 3 + torch.arange(count)[:, None] % 7
    ids = ids * mask
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": (ids % 3).masked_fill(ids % 5 == 0, -100)}


@pytest.mark.parametrize("batch_first", [True, False])
def test_tags(batch_first):
    model, batch = Tagger(batch_first).eval(), distinct()
    model.embed = nn.Embedding(300, 12)
    tracker = Tracker(model, batch, points="tokens", probe_size=50)
    snapshot, rows = tracker.measure(), tracker.capture()
    seen = watch(model, lambda: model.loss(batch))
    layers = {name: seen[name if name != "input" else "embed"] for name in rows}
    layers = {name: x if batch_first else x.transpose(0, 1) for name, x in layers.items()}
    texts, positions = located(rows["input"], layers["input"])
    for name, x in layers.items():
        torch.testing.assert_close(rows[name], x[texts, positions])
    labels = batch["labels"][texts, positions]
    assert len({*zip(texts.tolist(), positions.tolist(), strict=True)}) == snapshot.samples == 50
    assert positions.min() > 0 and labels.min() >= 0 and snapshot.points == "tokens"
    usable = (batch["labels"][:, 1:] >= 0).sum(1)
    drawn = texts.bincount(minlength=24)
    assert (drawn >= usable.clamp(max=drawn.max() - 1)).all(), "the tokens are spread evenly"
    check_classes(snapshot.scalars["net.layers.1"], rows["net.layers.1"], rows["input"], labels)
    assert "50 tokens of 24 samples" in str(tracker) and "batch['labels'] at each token, 3 classes" in str(tracker)


def test_padding_and_batch_size_play_no_part():
    model = Tagger()
    first, *others = (
        measure(model, m.loader(batch_size=size, **tagged(side, length)), points="tokens", probe_size=100)
        for size, side, length in ((12, "right", None), (5, "right", 14), (7, "left", None))
    )
    for other in others:
        assert_same_scalars(first, other, 1e-3)


class Segmenter(m.NoForward):
    def __init__(self):
        down = nn.Sequential(nn.Conv2d(3, 6, 3, padding=1), nn.Tanh(), nn.Conv2d(6, 8, 2, stride=2), nn.Tanh())
        super().__init__(nn.Sequential(*down, nn.ConvTranspose2d(8, 5, 2, stride=2), nn.Tanh(), nn.Conv2d(5, 3, 1)))

    def loss(self, batch):
        return F.cross_entropy(self.net(batch["image"]), batch["segments"], ignore_index=7)


def pictures(count=20):
    image = torch.randn(count, 3, 6, 10, generator=torch.Generator().manual_seed(0))
    return {"image": image, "segments": image.argmax(1).masked_fill(image[:, 0] > 1, 7)}


def test_pixels_are_read_at_the_same_relative_place():
    model, batch = Segmenter(), pictures()
    tracker = Tracker(model, batch, points="tokens", probe_size=200)
    snapshot, rows = tracker.measure(), tracker.capture()
    image, y, x = located(rows["input"], batch["image"].movedim(1, -1))
    for name, stride in (("net.1", 1), ("net.3", 2), ("net.5", 1)):
        layer = model.net[: int(name[-1]) + 1](batch["image"]).detach()
        torch.testing.assert_close(rows[name], layer[image, :, y // stride, x // stride])
    labels = batch["segments"][image, y, x]
    assert set(labels.tolist()) == {0, 1, 2} and set(Counter(image.tolist()).values()) == {10}
    check_classes(snapshot.scalars["net.5"], rows["net.5"], rows["input"], labels)
    assert "batch['segments'] has a label for each position, which points=\"tokens\"" in described(model, batch)


def described(model, data):
    tracker = Tracker(model, data)
    tracker.capture()
    return str(tracker)


@pytest.mark.parametrize(
    ("convert", "classes"),
    [
        (lambda labels: labels[:, None], 3),
        (lambda labels: F.one_hot(labels).movedim(-1, 1).float(), 3),
        (lambda labels: (labels[:, None] > 0).float(), 2),
        (lambda labels: labels.masked_fill(labels == 0, 255), 2),
        (lambda labels: (labels > 0) * 255, 2),
        (lambda labels: labels.repeat_interleave(2, 1).repeat_interleave(2, 2), 3),
    ],
)
def test_masks_as_people_store_them(convert, classes):
    image = pictures()["image"]
    tracker = Tracker(Segmenter().net, (image, convert(image.argmax(1))), points="tokens", probe_size=200)
    assert tracker.measure().scalars["input"]["knn_accuracy"] > 0.8
    assert f"at each token, {classes} classes" in str(tracker)


def test_a_depth_map_gives_targets():
    image = pictures()["image"]
    tracker = Tracker(Segmenter().net, (image, image[:, :1] * 2), points="tokens", probe_size=200)
    found, rows = tracker.measure().scalars["5"], tracker.capture()
    assert found["knn_r2"] == pytest.approx(reference.knn_r2(reference.rows(rows["5"]), rows["input"][:, 0]))


def test_patches_follow_their_pixels_and_take_their_images_class():
    net = timm.create_model("vit_tiny_patch16_224", embed_dim=24, depth=2, img_size=(16, 24), patch_size=8).eval()
    images, labels = torch.randn(10, 3, 16, 24), torch.arange(10) % 2
    tracker = Tracker(net, (images, labels), points="tokens", probe_size=40)
    snapshot, rows = tracker.measure(), tracker.capture()
    image, y, x = located(rows["input"], images.movedim(1, -1))
    block = watch(net, lambda: net(images))["blocks.1"]
    torch.testing.assert_close(rows["blocks.1"], block[image, 1 + y // 8 * 3 + x // 8])
    check_classes(snapshot.scalars["blocks.1"], rows["blocks.1"], rows["input"], labels[image])
    assert snapshot.features_layer in rows and all(len(layer.unique(dim=0)) == 40 for layer in rows.values())


def test_frames():
    class Video(nn.Module):
        def __init__(self):
            super().__init__()
            self.frames = nn.Sequential(nn.Conv2d(2, 3, 3), nn.Tanh(), nn.Flatten())
            self.time = nn.GRU(12, 7, batch_first=True)

        def forward(self, x):
            return self.time(self.frames(x.flatten(0, 1)).unflatten(0, x.shape[:2]))[0]

    net, x = Video(), torch.randn(8, 5, 2, 4, 4)
    rows = Tracker(net, x, points="tokens").capture()
    assert [tuple(layer.shape) for layer in rows.values()] == [(40, 32), (40, 12), (40, 7)]
    torch.testing.assert_close(rows["time"], net(x).detach()[located(rows["input"], x.flatten(2))])


def test_strided_frames_of_padded_sequences():
    class Speech(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Conv1d(4, 6, 2, stride=2), nn.Tanh())

        def forward(self, x, attention_mask):
            return self.net(x)

    mask = torch.arange(12) < 4 + 2 * (torch.arange(10)[:, None] % 5)
    net, x = Speech(), torch.randn(10, 4, 12) * mask[:, None]
    rows = Tracker(net, {"x": x, "attention_mask": mask}, points="tokens").capture()
    clip, frame = located(rows["input"], x.transpose(1, 2))
    assert mask[clip, frame].all() and len(clip) == mask.sum() // 2
    torch.testing.assert_close(rows["net.1"], net.net(x).detach()[clip, :, frame // 2])


def test_nodes():
    class Nodes(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.act, self.head = SAGEConv(4, 9), nn.Tanh(), nn.Linear(9, 2)

        def forward(self, x, edge_index):
            return self.head(self.act(self.conv(x, edge_index)))

    points = [torch.randn(4 + k % 3, 4) for k in range(12)]
    graphs = [Data(x=x, y=(x[:, 0] > 0).long(), edge_index=torch.tensor([[0, 1, 2], [1, 2, 3]])) for x in points]
    net, whole = Nodes(), next(iter(GraphLoader(graphs, 12)))
    tracker = Tracker(net, GraphLoader(graphs, 5), points="tokens", probe_size=40)
    snapshot, rows = tracker.measure(), tracker.capture()
    nodes = located(rows["input"], whole.x)
    torch.testing.assert_close(rows["act"], net.act(net.conv(whole.x, whole.edge_index)).detach()[nodes])
    check_classes(snapshot.scalars["act"], rows["act"], rows["input"], whole.y[nodes])


def test_a_language_models_own_ids_are_no_classes():
    config = transformers.GPT2Config(vocab_size=30, n_embd=16, n_layer=2, n_head=2)
    net, ids = transformers.GPT2LMHeadModel(config), torch.randint(30, (12, 10))
    snapshot = measure(net, {"input_ids": ids, "labels": ids.clone()}, points="tokens")
    assert snapshot.samples == 12 * 9 and "knn_accuracy" not in snapshot.scalars["transformer.h.1"]
    assert 'points="tokens"' in described(net, {"input_ids": ids}) and "hint" not in described(m.mlp(), m.vectors())


@pytest.mark.parametrize("name", ["tags", "pixels"])
def test_training_is_untouched_and_the_tokens_stay(name):
    items = [{key: value[k] for key, value in pictures().items()} for k in range(20)]
    setup = (
        Setup(Tagger, lambda: (m.loader(**tagged()),))
        if name == "tags"
        else Setup(Segmenter, lambda: (m.loader(items),))
    )
    callback = monitor(points="tokens", probe_size=64, random_baseline=True)
    assert outcome(setup, [callback])[1] == outcome(setup, [])[1]
    assert [snapshot.samples for snapshot in callback.history] == [64] * 3
    assert callback.history[-1].scalars["input"]["cka_to_start"] > 0.99


def test_bad_input():
    with pytest.raises(ValueError, match=r'found none: relu2 has shape \(3, 36\).*`points="samples"`'):
        measure(m.mlp(), m.vectors(), points="tokens")
    with pytest.raises(ValueError, match="head cannot be read at the tokens"):
        measure(m.Transformer(), m.loader(**m.texts()), points="tokens", layers=["net", "head"])
    with pytest.raises(ValueError, match=r"Unknown value of `points` 'token'\. The nearest are: tokens"):
        measure(m.mlp(), m.vectors(), points="token")
    with pytest.raises(ValueError, match="nothing is pooled"):
        measure(m.mlp(), m.vectors(), points="tokens", pooling="mean")
    with pytest.raises(ValueError, match="fewer than 2 tokens"):
        measure(Segmenter(), pictures() | {"segments": torch.full((20, 6, 10), 7)}, points="tokens")


def test_labels_that_fit_no_layer_and_the_advice():
    net = nn.Sequential(nn.Embedding(30, 8), nn.Linear(8, 8), nn.Tanh())
    data = torch.randint(30, (12, 10)), torch.randint(3, (12, 9))
    with pytest.warns(GeometryWarning, match=r"batch\[1\] fit no layer.*\(3, 9\).*\(10,\) positions.*`label_fn`"):
        assert "knn_accuracy" not in measure(net, data, points="tokens").scalars["2"]
    advised = measure(net, data, points="tokens", label_fn=lambda batch: F.pad(batch[1], (0, 1), value=-100))
    assert advised.samples == 12 * 8 and np.isfinite(advised.scalars["2"]["knn_accuracy"])


def test_a_u_nets_features_are_those_before_its_head():
    parts = Segmenter().net
    net = nn.Sequential(OrderedDict(encoder=parts[:4], decoder=parts[4:], last=nn.Sigmoid()))
    data = pictures()["image"], pictures()["image"].argmax(1)
    assert [measure(net, data, points=each).features_layer for each in ("samples", "tokens")] == [
        "encoder.3",
        "decoder.5",
    ]
