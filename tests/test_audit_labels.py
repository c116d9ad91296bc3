"""The audit's labels: joined by name, missing, memorised, and the calibration of their probabilities."""

import math

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from lightning_geom import BoundaryScan, GeometryWarning, functional
from tests import models as m
from tests.test_audit import blobs, flagged, network, run
from tests.test_audit_copies import digits, mlp


def named(x, y, classes):
    data = TensorDataset(x, y)
    data.classes = classes
    return data


def test_classes_are_joined_by_name():
    (x, y), (u, v) = blobs((100, 100, 100, 100)), blobs((0, 40, 40, 40, 40), seed=1)
    names, own = ["ant", "bee", "cat", "dog", "elk"], ["elk", "dog", "cat", "bee"]
    labels = torch.tensor([own.index(names[label]) for label in v])
    wrong = int((v == 1).nonzero()[0])
    labels[wrong] = own.index("dog")
    y[:8] = (y[:8] + 1) % 4
    result = run({"train": named(x, y, names[:4]), "test": named(u, labels, own)})
    samples = {name: column[400:] for name, column in result.samples.items()}
    assert samples["label"] == labels.tolist() and samples["class"] == [own[label] for label in labels]
    assert [index for split, index in flagged(result, "is_label_error") if split == "test"] == [wrong]
    assert (samples["suggested_label"][wrong], samples["suggested_class"][wrong]) == (own.index("bee"), "bee")
    assert "Only 'train' has samples of 'ant'." in str(result) and "Only 'test' has samples of 'elk'." in str(result)
    assert "nearly match" not in str(result)


@pytest.mark.parametrize(("first", "second"), [("Cats", "cat"), ("aeroplane", "airplane"), ("part 1", "part 2")])
def test_names_that_nearly_match(first, second):
    data = {"a": named(*blobs(), ["x", "y", first]), "b": named(*blobs(seed=1), ["x", "y", second])}
    assert (f"nearly match: {first!r} beside {second!r}" in str(run(data))) == ("part" not in first)


@pytest.mark.parametrize(("mark", "outputs"), [(-1, 3), (-1, 1000), (-100, 1000)])
def test_unlabelled_rows_are_no_class(mark, outputs):
    x, y = blobs()
    y[[3, 33, 93, 153, 203, 283]] = (y[[3, 33, 93, 153, 203, 283]] + 1) % 3
    y[::10], x[20] = mark, x[21]
    result = run((x, y), network(outputs))
    assert [index for _, index in flagged(result, "is_label_error")] == [3, 33, 93, 153, 203, 283]
    assert all(
        math.isnan(value) for name in ("label_error_probability", "score") for value in result.samples[name][::10]
    )
    assert mark not in result.samples["closest_inter_label"] and "Of 30 samples without a label" in str(result)
    kept = result.keep()["data"]
    assert 10 in kept and 21 in kept and 20 not in kept  # Of two copies, the one with a label stays.


@pytest.mark.parametrize(("labels", "names"), [([-1, 1], None), ([-2, -1, 0, 1], None), ([-1, 0, 1], {-1: "other"})])
def test_minus_one_can_be_a_class(labels, names):
    x, y = blobs((60,) * len(labels))
    samples = run((x, torch.tensor(labels)[y]), network(10), class_names=names).samples
    assert not any(map(math.isnan, samples["label_error_probability"]))


def trained(net, x, y, steps):
    optimizer = torch.optim.Adam(net.parameters(), 5e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(x), y).backward()
        optimizer.step()
    return net


def with_errors(y, share, classes):
    wrong = torch.rand(len(y)) < share
    return y.where(~wrong, (y + torch.randint(1, classes, y.shape)) % classes), wrong


@pytest.mark.parametrize("share", [0.03, 0.2])
def test_memorised_errors_are_found_from_the_input(share):
    (x, y), net = digits(), mlp()
    x, (y, wrong) = x[:1000], with_errors(y[:1000], share, 10)
    trained(net, x, y, 500)
    assert (net(x).argmax(1) == y).float().mean() > 0.99
    m.make_trainer(scan := BoundaryScan(report=False), max_steps=1).fit(m.Plain(net), m.loader((x, y), 100))
    flags = torch.tensor(scan.result.samples["is_label_error"])
    assert flags[wrong].float().mean() > 0.8 and wrong[flags].float().mean() > 0.6
    assert "may have memorised the labels of 'train'" in str(scan.result)


@pytest.mark.parametrize("has_test", [False, True])
def test_memorised_labels_that_the_input_cannot_judge_get_no_number(has_test):
    net = mlp(20, 2)
    x = torch.randn(800, 20)
    y, _ = with_errors((x[:, 0] * x[:, 1] * x[:, 2] > 0).long(), 0.1, 2)
    data = {"train": (x[:600], y[:600]), "test": (x[600:], y[600:])}
    with pytest.warns(GeometryWarning, match="'train' could not be judged.*earlier checkpoint"):
        result = run(data if has_test else {"train": data["train"]}, trained(net, *data["train"], 300), dirpath="out")
    assert "train: 600 samples, labels could not be judged" in str(result)
    assert not any(p <= 0.5 for p in result.samples["label_error_probability"][:600])
    assert result.summary.splits[0].label_errors != 0


@pytest.mark.parametrize("share", [0.03, 0.1])
def test_each_band_holds_about_its_share_of_errors(share):
    """Similar classes overlap, so that even the sure guesses are often wrong."""
    chances, truth = [], []
    for seed in range(6):
        torch.manual_seed(seed)
        y, centres = torch.arange(2000) % 10, torch.randn(5, 60).repeat_interleave(2, 0) + 0.6 * torch.randn(10, 60)
        x = centres[y] * 0.4 * (0.5 + torch.rand(2000, 1)) + torch.randn(2000, 60)
        labels, wrong = with_errors(y, share, 10)
        chances.append(functional.label_errors(x, labels).probability)
        truth.append(wrong)
    chances, truth = torch.cat(chances), torch.cat(truth).double()
    for low, high in ((0.5, 0.7), (0.7, 0.9), (0.9, 1)):
        band = (chances > low) & (chances <= high)
        assert band.sum() >= 20 and abs(truth[band].mean() - chances[band].mean()) < 0.2


def test_rare_classes_are_not_flagged_for_being_rare():
    x, y = digits()
    is_kept = (y < 7) | (torch.arange(len(y)) < 80)
    x, (labels, wrong) = x[is_kept], with_errors(y[is_kept].clamp(max=6), 0.05, 7)
    is_rare = y[is_kept] >= 7
    flags = functional.label_errors(x, labels.where(~is_rare, y[is_kept])).probability > 0.5
    assert is_rare.sum() > 20 and flags[is_rare].sum() <= 1 and flags[wrong & ~is_rare].float().mean() > 0.7


def test_errors_that_come_in_one_batch_are_found():
    """They are each other's neighbours, so few of them are among the surest samples."""
    (x, y), numbers = digits(), torch.arange(700)
    flags = flagged(run((x[:700], (y[:700] + (numbers < 100) * (1 + numbers % 9)) % 10), mlp()), "is_label_error")
    assert len(flags) > 50 and max(index for _, index in flags) < 100


def test_minus_one_beside_two_classes_is_no_label():
    x, y = blobs((100, 100))
    y[::5] = -1
    assert run((x, y), network(10)).keep() == {"data": list(range(200))}
