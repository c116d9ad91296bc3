"""`rms`, `outlier_ratio` and `dead_units`, which are read before pooling and sketching."""

import pytest
import torch
from torch import nn

from lightning_geom import functional, measure, metrics
from tests import models as m
from tests import reference
from tests.oracle import watch
from tests.test_metrics import floats


def check(values, columns):
    expected = reference.units(reference.rows(columns))
    assert {name: values[name] for name in expected} == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("options", [{}, {"max_features": 15}, {"pooling": "mean"}, {"points": "tokens"}])
def test_a_unit_of_a_map_is_a_channel(options):
    net, x = nn.Sequential(nn.Conv2d(3, 8, 1), nn.ReLU(), nn.Conv2d(8, 4, 1)), torch.randn(21, 3, 8, 8)
    net[0].bias.data[:3] = -100
    found, maps = measure(net, m.loader((x,), 4), **options).scalars, net[:2](x)
    check(found["1"], maps.movedim(1, -1).flatten(0, 2))
    check(found["input"], x.movedim(1, -1).flatten(0, 2))
    assert found["1"]["dead_units"] == 3 / 8
    assert floats(functional.unit_statistics(maps)) == pytest.approx(floats(metrics.UnitStatistics()(maps)))
    check(floats(functional.unit_statistics(maps)), maps.movedim(1, -1).flatten(0, 2))


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize(("side", "length", "size"), [("right", None, 48), ("left", 12, 5)])
def test_a_unit_of_a_token_is_a_feature_and_padding_does_not_count(batch_first, side, length, size):
    model = m.Transformer(batch_first).eval()
    (batch,) = m.loader(batch_size=48, **m.texts())
    tokens = watch(model, lambda: model.loss(batch))["net.layers.1"]
    tokens = tokens if batch_first else tokens.transpose(0, 1)
    found = measure(model, m.loader(batch_size=size, **m.texts(side, length))).scalars["net.layers.1"]
    check(found, tokens[batch["attention_mask"] > 0])


def test_saturated_units_are_dead_and_samples_that_fill_a_batch_do_not_count():
    class FixedBatch(nn.Sequential):
        def forward(self, x):
            return super().forward(x.view(9, 8))

    net, x = FixedBatch(nn.Linear(8, 10), nn.Tanh()), m.vectors(30)[0]
    net[0].bias.data[:4] = 50
    found = measure(net, m.loader((x,), 9)).scalars["1"]
    check(found, net[1](net[0](x)))
    assert found["dead_units"] == 0.4


def test_the_axis_can_be_named():
    x = torch.randn(6, 4, 5)
    x[:, 0] = 1
    assert [float(functional.unit_statistics(x, axis)["dead_units"]) for axis in (1, None)] == [0.25, 0]
    assert metrics.UnitStatistics(unit_axis=1)(x)["dead_units"] == 0.25
    with pytest.raises(ValueError, match="`unit_axis` must be an axis"):
        functional.unit_statistics(x, 3)
