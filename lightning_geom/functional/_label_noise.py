"""From evidence on the classes to the probability that a label is wrong.

A sample's true class follows a softmax of its weighted scores, and its label follows from that class by noise: at
random, from one class to another as a rule, or to a class that the sample resembles. The weights are fitted by
likelihood under noise that is counted generously, since fitting both at once would shrink it to "no noise". The rate of
random noise is then fitted to those weights.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_geom.functional._arithmetic import seeded
from lightning_geom.functional._class_evidence import Evidence, multiplicities

_ROUNDS = 3
_NEWTON_STEPS = 12
_FITTED_ROWS = 20_000
_COUNTED_IN_A_CLASS = 100  # With many classes, noise is counted on more rows than are fitted.
_FIRST_NOISE = 0.1
# Noise is counted on this share of each class, and wherever the guess is this certain. Among the others, wrong guesses
# would pass for noise.
_SUREST, _CERTAIN = 0.2, 0.99
# A pair of classes gets a rate of its own from this many standard deviations, and has it in full at twice as many.
_STANDS_OUT = 4.0
# A small set cannot show as many. There it is enough that a pair has this many labels, and this share of its class.
_PLAIN_COUNT, _PLAIN_SHARE = 5, 0.25
# People confuse the sure samples least. These three were set on the labels of CIFAR-10N.
_CONFUSED_OVER_SURE, _MOST_CONFUSED, _CONFUSION_TEMPERATURE = 27.0, 0.3, 4.0
_DOUBTING_SAMPLES = 500  # Confusion is counted as if so many more sure samples showed none.
# The weights are fitted as if at least this many labels were wrong, or they would soften to explain a few errors away.
_LEAST_FITTED_NOISE = 0.03
# Over a class's size squared, the chance that a true member resembles none of the others. It is greater in a
# rare class, which the fits neglect.
_NOVELTY = 3.0
_CHUNK_ROWS = 16_384


class Verdicts(NamedTuple):
    """For each sample: the probability that its label is wrong, the likeliest other class, and that of all classes
    if the label is not looked at, with the chance that this is the true one."""

    probability: Tensor
    alternative: Tensor
    predicted: Tensor
    certainty: Tensor


def _features(evidence: Evidence, rows: Tensor) -> Tensor:
    scores = evidence.scores[rows].double()
    return scores - scores.mean(1, keepdim=True)


def _fitted_weights(features: Tensor, offsets: Tensor, likelihoods: Tensor, weights: Tensor) -> Tensor:
    """Return the weights under which the labels are likeliest. On easy data a penalty keeps them finite and alike.

    `offsets` are the candidates' prior log-odds. No weight is negative.
    """
    identity = torch.eye(len(weights), dtype=weights.dtype, device=weights.device)
    penalty = 0.003 * identity + identity - 1 / len(weights)

    def objective(candidate: Tensor) -> Tensor:
        chances = ((features @ candidate + offsets).softmax(1) * likelihoods).sum(1)
        return chances.log().sum() - candidate @ penalty @ candidate / 2

    reached = objective(weights)
    for _ in range(_NEWTON_STEPS):
        before = (features @ weights + offsets).softmax(1)
        after = before * likelihoods / (before * likelihoods).sum(1, keepdim=True)
        centred = features - (before[:, :, None] * features).sum(1, keepdim=True)
        gradient = (after[:, :, None] * centred).sum((0, 1)) - penalty @ weights
        curvature = (before[:, :, None] * centred).flatten(0, 1).T @ centred.flatten(0, 1)
        is_free = (weights > 0) | (gradient > 0)
        step = torch.linalg.solve(curvature * (is_free[:, None] & is_free) + penalty, gradient * is_free)
        # The curvature leaves out the noise, so the best step is often longer.
        candidates = [(weights + factor * step).clamp(min=0) for factor in (0.0, 0.25, 1.0, 3.0)]
        values = torch.stack([reached, *map(objective, candidates[1:])])
        weights, reached = candidates[int(values.argmax())], values.max()
    return weights


def _with_noise_rate(classes: Tensor, rate: float | Tensor, sizes: Tensor) -> Tensor:
    """Return the chance of each sample's label under each candidate, if wrong labels follow the classes' sizes."""
    chances = rate * sizes[classes[:, :1]] / (sizes.sum() - sizes[classes])
    chances[:, 0] = 1 - rate
    return chances


class _Guesses(NamedTuple):
    """For each sample: its candidate `classes` with their `chances`, and the likeliest class with its own."""

    classes: Tensor
    chances: Tensor
    predicted: Tensor
    certainty: Tensor

    def surest(self) -> "_Guesses":
        """Return the surest of the samples that are taken for each class."""
        order = self.certainty.argsort(descending=True, stable=True)
        order = order[self.predicted[order].argsort(stable=True)]
        predicted, totals = self.predicted[order], self.predicted.bincount()
        places = torch.arange(len(order), device=order.device) - (totals.cumsum(0) - totals)[predicted]
        is_sure = (places < _SUREST * totals[predicted]) | (self.certainty[order] > _CERTAIN)
        return _Guesses(*(part[order[is_sure]] for part in self))


def _fitted_rate(classes: Tensor, chances: Tensor, sizes: Tensor) -> Tensor:
    """Return the rate of random noise under which the labels are likeliest, by expectation maximisation."""
    right, wrong = chances[:, 0], (chances * _with_noise_rate(classes, 1.0, sizes)).sum(1)
    rate = right.new_tensor(_FIRST_NOISE)
    for _ in range(_NEWTON_STEPS):
        rate = (rate * wrong / (rate * wrong + (1 - rate) * right).clamp(min=1e-300)).mean()
    return rate


class _Noise(NamedTuple):
    """The `likelihoods` of each sample's label under each candidate, and how many counted labels were `systematic`."""

    likelihoods: Tensor
    systematic: Tensor


def _counted_noise(classes: Tensor, sure: _Guesses, sizes: Tensor, fitted_rate: Tensor, is_generous: bool) -> _Noise:
    """Count the noise on the `sure` samples.

    A pair of classes whose count stands out has a rate of its own, and the others share what is left of `fitted_rate`.
    If it `is_generous`, they share their counted rate where that is higher, and wrong guesses count as noise too.
    """
    count, is_other = len(sizes), sure.classes != sure.predicted[:, None]
    pairs, places = (sure.predicted[:, None] * count + sure.classes).unique(return_inverse=True)
    seen = places[:, 0].bincount(is_other[:, 0].double(), len(pairs))
    misses = places.flatten().bincount((sure.chances * is_other).flatten(), len(pairs)) * (not is_generous)
    truth, given = pairs // count, pairs % count
    members = sure.predicted.bincount(minlength=count)[truth]
    shares = sizes[given] / (sizes.sum() - sizes[truth])
    systematic = torch.zeros_like(seen)
    for _ in range(2):
        rate = ((seen - misses - systematic).sum().clamp(min=0) + 0.5) / (len(sure.classes) + 1)
        usual = misses + rate * shares * members
        deviations = (seen - usual) / (usual + 0.25).sqrt()
        is_plain = (seen >= _PLAIN_COUNT) & (seen > _PLAIN_SHARE * members) & (seen > 2 * usual)
        systematic = (seen - usual) * (deviations / _STANDS_OUT - 1).clamp(0, 1).maximum(is_plain)
    fitted_rate = (fitted_rate - systematic.sum() / len(sure.classes)).clamp(min=0.5 / (len(sure.classes) + 1))
    rate = rate.maximum(fitted_rate) if is_generous else fitted_rate
    own_rates = systematic / (members + 1)
    wanted = classes * count + classes[:, :1]
    found = torch.searchsorted(pairs, wanted).clamp(max=len(pairs) - 1)
    likelihoods = _with_noise_rate(classes, rate, sizes) + own_rates[found] * (pairs[found] == wanted)
    likelihoods[:, 0] -= truth.bincount(own_rates, count)[classes[:, 0]]
    return _Noise(likelihoods.clamp(min=1e-12), systematic.sum())


def _rate_of_confusion(sure: _Guesses, systematic: Tensor, classes: int) -> float:
    """Return the share of all labels that went to a class which the sample resembles, as when people confuse two.

    It shows where the sure samples have the label of a similar class clearly more often than misses and labels that
    went astray at random explain.
    """
    similar = min(3, (classes - 1) // 3)
    ranks = (sure.chances > sure.chances[:, :1]).sum(1)
    astray = (ranks > similar).sum() * (classes - 1) / (classes - 1 - similar)
    misses = (1 - sure.certainty).sum()
    standard_error = (misses + astray / 2 + 1).sqrt()
    excess = (ranks > 0).sum() - astray - misses - systematic - 2 * standard_error
    return float((_CONFUSED_OVER_SURE * excess / (len(ranks) + _DOUBTING_SAMPLES)).clamp(0, _MOST_CONFUSED))


def _resemblances(chances: Tensor, sizes: Tensor) -> Tensor:
    """Return the chance of each sample's label under each candidate, if that was confused with another class.

    `sizes` are those of the candidates. Softening them too would make every rare label look like a confusion.
    """
    weights = sizes * (chances / sizes) ** (1 / _CONFUSION_TEMPERATURE)
    shares = weights[:, :1] / (weights.sum(1, keepdim=True) - weights).clamp(min=1e-300)
    shares[:, 0] = 0
    return shares


def _guesses(evidence: Evidence, rows: Tensor, weights: Tensor, sizes: Tensor) -> _Guesses:
    classes, counts = evidence.classes[rows], multiplicities(len(sizes))
    scores = torch.cat([_features(evidence, part) @ weights for part in rows.split(_CHUNK_ROWS)])
    chances = (scores + (counts * sizes[classes]).log()).softmax(1)
    certainty, column = (chances / counts).flip(1).max(1)  # A tie must not go to the label.
    return _Guesses(classes, chances, classes.flip(1).gather(1, column[:, None])[:, 0], certainty)


def _verdicts(guesses: _Guesses, sure: _Guesses, rate: Tensor, sizes: Tensor) -> Verdicts:
    classes, chances, predicted, certainty = guesses
    counts, own_sizes = multiplicities(len(sizes)), sizes[classes[:, 0]]
    likelihoods, systematic = _counted_noise(classes, sure, sizes, rate, is_generous=False)
    likelihoods.lerp_(_resemblances(chances, counts * sizes[classes]), _rate_of_confusion(sure, systematic, len(sizes)))
    rarity = (sizes.mean() / own_sizes).clamp(min=1).sqrt()
    joint = chances * likelihoods
    right = joint[:, 0] + _NOVELTY / own_sizes.square() * rarity * own_sizes / sizes.sum() * likelihoods[:, 0]
    wrong = joint[:, 1:].sum(1)
    alternative = classes.gather(1, 1 + (joint / counts)[:, 1:].argmax(1, keepdim=True))[:, 0]
    return Verdicts(wrong / (wrong + right), alternative, predicted, certainty)


def judge_labels(evidence: Evidence, sizes: Tensor) -> Verdicts:
    """Return the verdicts on labelled samples. `sizes` are those of the classes in all the data."""
    count = len(evidence.classes)
    order = torch.randperm(count, generator=seeded("label noise"), device="cpu")
    fitted, counted = (
        order[:most].sort().values for most in (_FITTED_ROWS, max(_FITTED_ROWS, _COUNTED_IN_A_CLASS * len(sizes)))
    )
    classes, features = evidence.classes[fitted], _features(evidence, fitted)
    offsets = (multiplicities(len(sizes)) * sizes[classes]).log()
    weights = features.new_zeros(features.shape[2])
    likelihoods, floor = (_with_noise_rate(classes, rate, sizes) for rate in (_FIRST_NOISE, _LEAST_FITTED_NOISE))
    floor[:, 0] = 0
    for _ in range(_ROUNDS):
        weights = _fitted_weights(features, offsets, likelihoods.maximum(floor), weights)
        guesses = _guesses(evidence, counted, weights, sizes)
        sure, rate = guesses.surest(), _fitted_rate(guesses.classes, guesses.chances, sizes)
        # Too little noise here would soften the weights, under which there would seem to be still less.
        likelihoods = _counted_noise(classes, sure, sizes, rate, is_generous=True).likelihoods
    parts = [
        _verdicts(_guesses(evidence, rows, weights, sizes), sure, rate, sizes)
        for rows in torch.arange(count, device="cpu").split(_CHUNK_ROWS)
    ]
    return Verdicts(*map(torch.cat, zip(*parts, strict=True)))
