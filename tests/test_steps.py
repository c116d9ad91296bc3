"""The user's own step is what is measured, however it is spelt."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests import models as m
from tests.contract import Setup, both, check_contract
from tests.oracle import Truth


def wide():
    x, y = m.vectors()
    x[10::10] *= 30
    return 5 * x + 10, y


class Annotated(m.Plain):
    def loss(self, batch):
        x: torch.Tensor = (batch[0] - 10) / 5
        return F.cross_entropy(self(x), batch[1])


class IntoBatch(m.Plain):
    def loss(self, batch):
        batch[0] = batch[0].tanh()
        return F.cross_entropy(self(batch[0]), batch[1])


class InPlace(m.Plain):
    def loss(self, batch):
        x = batch[0]
        x.sub_(10).div_(5)
        return F.cross_entropy(self(x), batch[1])


def run_on(model, x):
    return model(x.sin())


class FreeFunction(m.Plain):
    def loss(self, batch):
        return F.cross_entropy(run_on(self, batch[0]), batch[1])


class RareClamp(m.NoForward):
    def loss(self, batch):
        return F.cross_entropy(self.net(batch[0].clamp(-40, 40)), batch[1])


class ZeroOffset(m.NoForward):
    def __init__(self):
        super().__init__()
        self.embed, self.offset = nn.Linear(8, 8), nn.Parameter(torch.zeros(8))

    def loss(self, batch):
        return F.cross_entropy(self.net(self.embed(batch[0]) + 10 * self.offset), batch[1])


SETUPS = {
    **{
        kind.__name__: Setup(kind, both(data=wide()))
        for kind in (Annotated, IntoBatch, InPlace, FreeFunction, RareClamp)
    },
    "zero offset": Setup(ZeroOffset, both(data=wide()), truth=Truth(input="embed.input")),
}


@pytest.mark.xfail(reason="forward is called in place of the step")
@pytest.mark.parametrize("name", SETUPS)
def test_the_step_is_measured(name):
    check_contract(SETUPS[name])
