"""Each layer is averaged over its own real positions."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_geom import GeometryWarning, Tracker, measure
from tests import models as m
from tests.oracle import masked_mean

COUNT, LENGTH = 30, 24


def real(shortest=6, seed=0):
    return torch.arange(LENGTH) < torch.randint(shortest, LENGTH + 1, (COUNT, 1), generator=torch.manual_seed(seed))


def rows(model, data, **options):
    return Tracker(model, data, **options).capture()


def assert_close(found, expected):
    torch.testing.assert_close(found, expected.detach(), rtol=1e-4, atol=1e-5)


class Series(nn.Module):
    def __init__(self, real_is=1):
        super().__init__()
        self.body, self.head, self.real_is = nn.Sequential(nn.Linear(4, 9), nn.GELU()), nn.Linear(9, 3), real_is

    def forward(self, x, padding_mask):
        return self.head(masked_mean(self.body(x), (padding_mask == self.real_is).float()))


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("real_is", [0, 1])
@pytest.mark.parametrize("spare", [0, 3])
def test_the_sign_of_a_mask_comes_from_the_data(real_is, left, spare):
    mask = F.pad(real(), (0, spare))
    mask = mask.flip(1) if left else mask
    model, x = Series(real_is), torch.randn(*mask.shape, 4) * mask[..., None]
    found = rows(model, (x, (mask == bool(real_is)).float()))
    assert_close(found["body.1"], masked_mean(model.body(x), mask))


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.body = nn.Embedding(20, 6), nn.Sequential(nn.Linear(6, 9), nn.Tanh())

    def forward(self, a, a_real, b, b_real):
        return masked_mean(self.body(self.embed(a)), a_real) @ masked_mean(self.body(self.embed(b)), b_real).T


def test_each_call_has_its_own_mask():
    model, masks = Pair(), (real(seed=1), real(seed=2))
    a, b = (torch.randint(1, 20, mask.shape) * mask for mask in masks)
    found = rows(model, {"a": a, "a_real": masks[0], "b": b, "b_real": masks[1]})
    for ids, mask, suffix in zip((a, b), masks, ("", "-2"), strict=True):
        assert_close(found[f"input{suffix}"], masked_mean(model.embed(ids), mask))
        assert_close(found[f"body.1{suffix}"], masked_mean(model.body(model.embed(ids)), mask))


def test_a_text_mask_never_touches_image_tokens_of_the_same_length():
    class Towers(Pair):
        def forward(self, input_ids, attention_mask, patches):
            return self.body(patches).mean(1) @ masked_mean(self.body(self.embed(input_ids)), attention_mask).T

    model, mask, patches = Towers(), real(), torch.randn(COUNT, LENGTH, 6)
    ids = torch.randint(1, 20, mask.shape) * mask
    found = rows(model, {"input_ids": ids, "attention_mask": mask, "patches": patches})
    assert_close(found["body.1"], model.body(patches).flatten(1))
    assert_close(found["body.1-2"], masked_mean(model.body(model.embed(ids)), mask))


class Audio(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv1d(1, 7, 3, 2), nn.Tanh(), nn.Conv1d(7, 5, 2, 2), nn.Tanh())

    def forward(self, wave, attention_mask):
        return self.body(wave[:, None])


@pytest.mark.parametrize("trimmed", [False, True])
def test_frames_after_strided_convolutions_are_those_of_the_sample_alone(trimmed):
    model, waves = Audio(), [torch.randn(int(length)) for length in real().sum(1)]

    def collate(samples):
        wave = nn.utils.rnn.pad_sequence(samples, batch_first=True)
        wave = wave if trimmed else F.pad(wave, (0, LENGTH - wave.shape[1]))
        return {"wave": wave, "attention_mask": wave != 0}

    found = rows(model, m.loader(waves, 4, collate_fn=collate))
    for name, depth in (("body.1", 2), ("body.3", 4)):
        assert_close(found[name], torch.stack([model.body[:depth](wave[None]).mean(1) for wave in waves]))
    assert_close(found["input"].norm(dim=1), torch.stack([wave.norm() for wave in waves]))


def test_frames_of_a_spectrogram_after_a_strided_convolution():
    class Speech(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Conv2d(1, 2, (3, 2), (2, 1)), nn.Tanh())

        def forward(self, x, lengths):
            return self.body(x[:, None])

    model, mask = Speech(), real()
    x = torch.randn(COUNT, LENGTH, 6) * mask[..., None]
    alone = [model.body(one[None, real]).mean(1).flatten() for one, real in zip(x, mask, strict=True)]
    assert_close(rows(model, (x, mask.sum(1)))["body.1"], torch.stack(alone))


@pytest.mark.parametrize("choices", [2, 3])
def test_each_choice_of_a_question_has_its_own_padding(choices):
    class Chooses(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = Series()

        def forward(self, x, attention_mask):
            return self.encoder(x.flatten(0, 1), attention_mask.flatten(0, 1).float())

    model, mask = Chooses(), real()
    x = torch.randn(COUNT, LENGTH, 4) * mask[..., None]
    found = rows(model, {"x": x.unflatten(0, (-1, choices)), "attention_mask": mask.unflatten(0, (-1, choices))})
    assert_close(found["input"], masked_mean(x, mask).view(-1, choices * 4))
    assert_close(found["encoder.body.1"], masked_mean(model.encoder.body(x), mask).view(-1, choices * 9))


def test_mask_fn_states_what_nothing_else_shows():
    net, mask = nn.Sequential(nn.Linear(4, 9), nn.GELU()), real()
    x = torch.randn(COUNT, LENGTH, 4).masked_fill(~mask[..., None], -9)
    assert rows(net, x)["1"].shape == (COUNT, LENGTH * 9)
    assert_close(rows(net, x, mask_fn=lambda batch: batch[..., 0] != -9)["1"], masked_mean(net(x), mask))


@pytest.mark.parametrize(
    ("mask_fn", "message"),
    [(lambda x: x[:, 0, 0], r"shape \(2, positions\).*\(2,\)"), (lambda x: x[..., 0] > 99, "Is it inverted")],
)
def test_a_wrong_mask_fn_is_named(mask_fn, message):
    with pytest.raises(ValueError, match=f"`mask_fn` must.*{message}"):
        measure(nn.Sequential(nn.Linear(4, 9), nn.GELU()), torch.randn(COUNT, LENGTH, 4), mask_fn=mask_fn)


def test_a_mask_fn_that_fits_no_layer_is_reported():
    with pytest.warns(GeometryWarning, match="`mask_fn` is not used"):
        measure(m.mlp(), m.vectors(), mask_fn=lambda batch: torch.ones(len(batch[0]), 5))


def test_padding_that_reaches_a_row_is_reported():
    class Careless(Series):
        def forward(self, x, attention_mask):
            return self.head(self.body(x).mean(1))

    mask = real()
    with pytest.warns(GeometryWarning, match=r"row at head\.input depends on its padding"):
        measure(Careless(), {"x": torch.randn(COUNT, LENGTH, 4) * mask[..., None], "attention_mask": mask})


def test_sizes_that_vary_are_refused_with_advice_that_works():
    net, series = nn.Sequential(nn.Linear(4, 9), nn.GELU()), [torch.randn(int(n), 4) for n in real().sum(1)]
    data = m.loader(series, 4, collate_fn=lambda items: nn.utils.rnn.pad_sequence(items, batch_first=True))
    with pytest.raises(ValueError, match="say where with `mask_fn`"):
        measure(net, data)
    found = rows(net, data, mask_fn=lambda batch: batch.any(2))
    assert_close(found["1"], torch.stack([net(one).mean(0) for one in series]))
