"""Which tensor is a layer's output, and which is its input."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_geom import GeometryWarning, init_gaussian, measure
from tests import models as m
from tests import reference
from tests.contract import Setup, both, check_contract
from tests.oracle import Truth


def dense(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, outputs), nn.Tanh())


class Pyramid(nn.Module):
    def __init__(self):
        super().__init__()
        self.stages = nn.ModuleList([nn.Conv2d(2, 5, 1), nn.Conv2d(5, 7, 2)])

    def forward(self, x):
        return [x, first := self.stages[0](x).relu(), self.stages[1](first)]


class Segmenter(m.NoForward):
    def __init__(self):
        super().__init__(nn.Conv2d(7, 3, 1))
        self.encoder = Pyramid()

    def loss(self, batch):
        return F.cross_entropy(self.net(self.encoder(batch[0].view(-1, 2, 2, 2))[-1]).flatten(1), batch[1])


class Table(m.NoForward):
    def __init__(self):
        super().__init__()
        self.tables, self.norm = nn.ModuleList(nn.Embedding(4, 2) for _ in range(2)), nn.BatchNorm1d(4)

    def forward(self, numbers, categories):
        embedded = [table(column) for table, column in zip(self.tables, categories.T, strict=True)]
        return self.net(torch.cat([self.norm(numbers), *embedded], 1))

    def loss(self, batch):
        return F.cross_entropy(self(batch[0], batch[2]), batch[1])


class Towers(m.NoForward):
    """The two inputs are halves of one tensor."""

    def __init__(self):
        super().__init__(nn.Sequential(dense(3, 9), dense(9, 7)))
        self.other = nn.Sequential(dense(5, 11), dense(11, 7))

    def loss(self, batch):
        return (self.net(batch[0][:, :3]) - self.other(batch[0][:, 3:])).square().mean()


class ComplexTanh(nn.Module):
    def forward(self, z):
        return torch.complex(z.real.tanh(), z.imag.tanh())


class Complex(m.NoForward):
    def __init__(self):
        super().__init__(nn.Sequential(nn.Linear(4, 9, dtype=torch.cfloat), ComplexTanh()))

    def loss(self, batch):
        return F.cross_entropy(self.net(torch.view_as_complex(batch[0].view(-1, 4, 2))).abs(), batch[1])


def table():
    x, y = m.vectors()
    return x[:, :4], y, (x[:, 4:6].abs() * 5).long() % 4


TOWERS = Truth(
    {"input-2": lambda seen, _: seen["other.input"]}, inputs={"other.0.1": "input-2", "other.1.1": "input-2"}
)
SETUPS = {
    "feature pyramid": Setup(
        Segmenter,
        layers=("encoder.stages.0.activation", "encoder"),
        truth=Truth(input="encoder.input", rows={"encoder": lambda seen, _: seen["encoder.stages.1"]}),
    ),
    "columns of a table": Setup(Table, both(data=table())),
    "two towers": Setup(Towers, layers=("input-2", "net.0.1", "net.1.1", "other.0.1", "other.1.1"), truth=TOWERS),
    "complex values": Setup(
        Complex,
        layers=("net.1",),
        truth=Truth({"input": lambda _, b: b[0], "net.1": lambda seen, _: torch.view_as_real(seen.raw("net.1"))}),
    ),
}


@pytest.mark.parametrize("name", SETUPS)
def test_the_right_tensors_are_read(name):
    check_contract(SETUPS[name])


def test_a_pyramid_is_read_at_its_deepest_map():
    model, (x, y) = Segmenter(), m.vectors()
    expected = reference.quantities(model.encoder(x.view(-1, 2, 2, 2))[-1], x, y)["scale"]
    assert measure(model, (x, y), layers="encoder").scalars["encoder"]["scale"] == pytest.approx(expected, rel=1e-5)


def test_the_previous_layer_is_that_of_the_same_tower():
    snapshot = measure(Towers(), m.vectors(), reference="previous")
    assert snapshot.references == {
        "net.0.1": "input",
        "net.1.1": "net.0.1",
        "other.0.1": "input-2",
        "other.1.1": "other.0.1",
    }


def test_a_lost_trail_is_an_error_where_it_matters_and_the_advice_works():
    class ThroughNumPy(nn.Module):
        def forward(self, x):
            return torch.from_numpy(x.detach().numpy() * 2)

    model, (x, y) = Towers(), m.vectors()
    model.other.insert(1, ThroughNumPy())
    with pytest.raises(ValueError, match=r"which input other\.2\.1.*NumPy.*`forward_fn` that runs one tower"):
        measure(model, (x, y))
    advised = measure(model, (x, y), forward_fn=lambda module, batch: module.other(batch[0][:, 3:]))
    expected = reference.quantities(model.other(x[:, 3:]), x[:, 3:], y)["scale"]
    assert advised.scalars["other.2.1"]["scale"] == pytest.approx(expected, rel=1e-5)


class ChannelsLast(nn.Linear):
    def forward(self, x):
        return super().forward(x.movedim(1, -1))


@pytest.mark.parametrize(
    ("layer", "shape", "axes"),
    [(nn.Conv2d(2, 6, 1), (2, 6, 6), (2, 3)), (nn.Conv1d(2, 6, 1), (2, 5), 2), (ChannelsLast(2, 6), (2, 4, 5), (1, 2))],
)
def test_the_mean_is_over_positions_wherever_the_features_lie(layer, shape, axes):
    net, x, y = nn.Sequential(layer, nn.Tanh()), torch.randn(30, *shape), torch.arange(30) % 3
    expected = reference.quantities(net(x).mean(axes), x, y)["scale"]
    assert measure(net, (x, y), pooling="mean").scalars["1"]["scale"] == pytest.approx(expected, rel=1e-5)


def test_a_map_has_no_first_token():
    with pytest.warns(GeometryWarning, match="1 are maps, with no first_token"):
        measure(nn.Sequential(nn.Conv2d(2, 6, 1), nn.Tanh()), torch.randn(30, 2, 4, 4), pooling="first_token")


def test_a_normalisation_layer_is_told_by_its_weights():
    class NormedLinear(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.zeros(200, 300))

    class ChannelNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.zeros(1, 8, 1, 1))

    net = nn.Sequential(NormedLinear(), ChannelNorm(), nn.LayerNorm((3, 4)))
    init_gaussian(net)
    assert net[0].weight.var().item() == pytest.approx(1 / 200, rel=0.04)
    assert (net[1].gain == 1).all() and (net[2].weight == 1).all()
