"""The automatic choices, on modules where the obvious one is wrong."""

import gc

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_geom import GeometryWarning, measure
from tests import models as m
from tests.reference import assert_same_scalars


class Preprocesses(m.Plain):
    def loss(self, batch):
        x, y = batch
        x = x.exp()
        return F.cross_entropy(self(x), y)


class Denoises(m.Plain):
    def loss(self, batch):
        clean, noisy = batch
        return F.mse_loss(self(noisy), clean[:, :3])


class Mixes(m.Plain):
    def loss(self, batch):
        return F.cross_entropy(self(batch[0].lerp(batch[0].flip(0), torch.rand(()))), batch[1])


def test_the_model_gets_what_the_step_would_give_it():
    net, (x, y) = m.mlp(), m.vectors()
    assert_same_scalars(measure(Preprocesses(net), (x, y)), measure(m.Plain(net), (x.exp(), y)))
    assert_same_scalars(
        measure(Denoises(net), (x, x.sin())), measure(m.Plain(net), x.sin()), but=["knn_r2", "linear_r2"]
    )
    assert_same_scalars(measure(Mixes(net), (x, y)), measure(m.Plain(net), (x, y)))


class Distils(m.NoForward):
    def __init__(self):
        super().__init__()
        self.big = m.mlp().requires_grad_(False)

    def loss(self, batch):
        target = self.big(batch[0])
        return F.mse_loss(self.net(batch[0]), target)


def test_the_student_is_measured_unless_the_teacher_is_named():
    assert list(measure(Distils(), m.vectors()).scalars) == ["input", "net.relu1", "net.relu2"]
    assert list(measure(Distils(), m.vectors(), layers="big.relu*").scalars) == ["input", "big.relu1", "big.relu2"]


class Tabular(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.net = nn.Embedding(4, 8), m.mlp()

    def forward(self, x, category):
        return self.net(x + self.embed(category))


def test_inputs_and_sample_numbers_are_not_labels():
    model, (x, y), category = Tabular(), m.vectors(), torch.arange(48) % 4
    assert "knn_accuracy" not in measure(model, (x, category, y.float())).scalars["input"]
    assert "knn_accuracy" not in measure(m.mlp(), (x, y.float(), torch.arange(48))).scalars["input"]
    assert measure(model, (x, category, y)).scalars["input"] == measure(m.mlp(), (x, y)).scalars["input"]


def test_an_autoencoders_features_are_its_code():
    net = nn.Sequential()
    net.encoder, net.decoder = m.mlp(4), nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 8))
    snapshot = measure(net, m.vectors())
    assert list(snapshot.scalars) == ["input", "encoder.relu1", "encoder.relu2", "encoder", "decoder.1"]
    assert snapshot.features_layer == "encoder"


def test_a_decoder_is_not_pooled_with_the_encoders_mask():
    class Translator(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.net = nn.Embedding(30, 8), nn.Transformer(8, 2, 1, 1, 16, batch_first=True)

        def forward(self, input_ids, attention_mask):
            source = self.embed(input_ids)
            return self.net(source, source.flip(1), src_key_padding_mask=attention_mask == 0)

    data = m.loader(**m.texts(length=12))
    layers = list(measure(Translator(), data).scalars)
    assert "net.encoder.layers.0" in layers and not any("decoder" in name for name in layers)
    with pytest.warns(GeometryWarning, match="other padding"):
        measure(Translator(), data, layers="net.decoder.layers.0")


def test_a_garbage_collection_in_the_pass_does_not_cut_the_trace():
    def collect(module, args, output):
        # torch 2.6 clears the weak references to a storage that is found in a dead cycle, though it lives on.
        cycle = [output.untyped_storage()]
        cycle.append(cycle)
        del cycle
        gc.collect(1)

    net, data = m.Plain(), m.vectors()
    expected = measure(net, data)
    for module in net.modules():
        module.register_forward_hook(collect)
    found = measure(net, data)
    assert found.observations["loss"]["layer"] == "net.head"
    assert found.observations == expected.observations
