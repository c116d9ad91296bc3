"""Judging the labels of each split, also where the network has been trained on them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_geom.functional._class_evidence import Evidence, Labels
from lightning_geom.functional._label_noise import Verdicts, judge_labels

FLAGGED = 0.5
# A split of this size is judged by itself, since a network may know its training data far better than any other.
_LARGE_SPLIT = 500
_JUDGED_FIT = 100  # Fewer samples cannot show memorising.
_NO_ERRORS, _SOME_ERRORS = 0.005, 0.05
# Rows that tell the classes this surely show about half of the wrong labels.
_ENOUGH_CERTAINTY = 0.75
_TELLING_FLAGS = 5


class Judged(NamedTuple):
    """The verdicts on all samples. One without a label has NaN and the class -1.

    Attributes:
        memorised: The numbers of the splits whose labels the network may have memorised.
        unjudged: Those of them of which the input alone tells too little. Only their flags have a probability.
    """

    verdicts: Verdicts
    memorised: list[int]
    unjudged: list[int]


class _Fit(NamedTuple):
    """How well one split's labels are known: by the model's own head, or NaN, and as error rates by layer.

    Every class counts equally in these, or a head that always names the largest class would seem trained.
    """

    own_accuracy: float
    errors: list[float]

    @property
    def is_trained(self) -> bool:
        """Whether the network seems to have been trained on these classes."""
        if math.isnan(self.own_accuracy):
            return self.errors[-1] < _NO_ERRORS and max(self.errors[1:-1] or self.errors[:1]) > _SOME_ERRORS
        return self.own_accuracy >= 0.9 * (1 - self.errors[-1])

    @property
    def error(self) -> float:
        return min(self.errors[-1], 1 - self.own_accuracy)  # NaN loses the comparison.


def _contradicts_labels(evidence: Evidence) -> Tensor:
    """Return, by sample and source, whether another class scores as high as the label."""
    return evidence.scores[:, 0] <= evidence.scores[:, 1:].amax(1)


def _fit(evidence: Evidence, layers: int, own_accuracy: float) -> _Fit:
    labels = evidence.classes[:, 0]
    weights = 1 / labels.bincount()[labels].double()
    return _Fit(own_accuracy, (weights @ _contradicts_labels(evidence)[:, :layers].double() / weights.sum()).tolist())


def _judge(evidence: Evidence, scores: Tensor, sizes: Tensor) -> Verdicts:
    verdicts = judge_labels(evidence._replace(scores=scores), sizes)
    # Where the rows know nothing of the labels, errors cannot be told from the rest.
    labels = evidence.classes[:, 0]
    chance = float((sizes[verdicts.predicted] / sizes.sum()).mean())
    if (verdicts.predicted == labels).double().mean() < chance + 3 * math.sqrt(chance * (1 - chance) / len(labels)):
        return verdicts._replace(probability=verdicts.probability.clamp(max=FLAGGED))
    return verdicts


def _is_overfitted(fit: _Fit, others: Sequence[_Fit]) -> bool:
    """Return whether a trained network knows these labels much better than others, or else nearly all of them."""
    if not fit.is_trained or any(other.error <= 1.5 * fit.error + _NO_ERRORS for other in others):
        return False
    return fit.error < _SOME_ERRORS or any(other.error > 2 * fit.error for other in others)


def _hides_errors(last_contradicts: Tensor) -> bool:
    """Return whether the last layer agrees with most of the labels that are flagged at the input."""
    return len(last_contradicts) >= _TELLING_FLAGS and bool(last_contradicts.double().mean() < 0.5)


def judge_splits(
    evidence: Evidence, labels: Labels, splits: Tensor, layers: int, own_accuracies: Sequence[float]
) -> Judged:
    """Judge all labels. The first `layers` sources of the evidence are layers, in the order of depth."""
    is_labelled = labels.codes >= 0
    nothing, unknown = torch.full_like(labels.codes, -1), torch.full_like(labels.codes, math.nan, dtype=torch.float64)
    judged = Judged(Verdicts(unknown, nothing, nothing.clone(), unknown.clone()), [], [])
    rows = {split: is_labelled & (splits == split) for split in splits[is_labelled].unique().tolist()}
    fits = {
        split: _fit(Evidence(*(part[own] for part in evidence)), layers, own_accuracies[split])
        for split, own in rows.items()
    }
    telling = [split for split, own in rows.items() if own.sum() >= _JUDGED_FIT]
    for split in sorted(rows, key=lambda split: split not in telling):
        own, fit = rows[split], fits[split]
        # Memorised labels would make a small split's scores look far surer than they are.
        unspoiled = is_labelled & ~torch.isin(splits, splits.new_tensor(judged.memorised))
        used = own if own.sum() >= _LARGE_SPLIT else unspoiled
        part = Evidence(*(each[used] for each in evidence))
        # With a trained network, fitted weights would prefer the layer that has memorised most.
        scores = part.scores[:, :, layers > 2 :].sum(2, keepdim=True) if fit.is_trained else part.scores
        verdicts = _judge(part, scores, labels.sizes)
        if split in telling and layers > 1 and (fit.is_trained or math.isnan(fit.own_accuracy)):
            # Even a first layer can memorise, if it is wide.
            early = _judge(part, part.scores[:, :, :1], labels.sizes)
            knows_enough = bool(early.certainty.mean() >= _ENOUGH_CERTAINTY)
            on_early_flags = _contradicts_labels(part)[own[used] & (early.probability > FLAGGED), layers - 1]
            others = [fits[other] for other in telling if other != split]
            if _is_overfitted(fit, others) or (knows_enough and _hides_errors(on_early_flags)):
                judged.memorised.append(split)
                if knows_enough:  # Memorising can only hide an error, so the greater doubt counts.
                    is_early = early.probability > verdicts.probability
                    verdicts = Verdicts(*(a.where(is_early, b) for a, b in zip(early, verdicts, strict=True)))
                else:
                    judged.unjudged.append(split)
                    verdicts.probability[verdicts.probability <= FLAGGED] = math.nan
        for whole, column in zip(judged.verdicts, verdicts, strict=True):
            whole[own] = column[own[used]]
    return judged
