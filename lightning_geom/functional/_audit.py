"""Wrong labels and copies, from the rows of several layers."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_geom.functional._arithmetic import as_rows, check_same_rows, full_precision
from lightning_geom.functional._class_evidence import Labels, class_evidence
from lightning_geom.functional._closeness import NEIGHBOURS
from lightning_geom.functional._components import Directions, joined_whitened
from lightning_geom.functional._duplicates import Copies, Originals, find_copies, look_past_groups
from lightning_geom.functional._label_noise import Verdicts
from lightning_geom.functional._labels import class_labels
from lightning_geom.functional._memorising import FLAGGED, judge_splits
from lightning_geom.functional._nearest import Neighbours, nearest_neighbours
from lightning_geom.functional._shards import Shard


@dataclass(frozen=True)
class Examination:
    """What was found, for all samples and the same in every process.

    Attributes:
        neighbours: None if there was no search.
        tight_classes: The classes whose samples are as close together as near copies are.
        verdicts: None with fewer than two classes. They and the rest are as in `Judged`.
    """

    copies: Copies
    neighbours: Neighbours | None
    tight_classes: list[int]
    verdicts: Verdicts | None = None
    memorised: Sequence[int] = ()
    unjudged: Sequence[int] = ()


@full_precision()
def examine(
    shard: Shard,
    layers: Sequence[Tensor],
    originals: Originals,
    splits: Tensor,
    codes: Tensor,
    own_accuracies: Sequence[float],
    advance: Callable[[int], object] | None,
) -> Examination:
    """Examine finite rows. Every process must call it.

    Args:
        layers: This process's rows at each layer, in the order of depth and with the input first.
        splits: For each of all samples, the number of its split. They ascend.
        codes: Each one's class from 0, or -1.
        own_accuracies: By split, the balanced accuracy of the model's own predictions, or NaN.
        advance: Gets the search's progress in pairs. With None, there is no search.
    """
    directions = [Directions(shard, rows) for rows in layers]
    own = near = None
    if advance is not None and any(layer.whitened_width for layer in directions):
        rows = joined_whitened(shard, directions)
        own = nearest_neighbours(shard, rows, originals.by_input, NEIGHBOURS, advance)
        near, own = look_past_groups(shard, rows, originals.by_input, own, codes)
        del rows
    copies = find_copies(originals, splits, near)
    neighbours, tight_classes = (None, []) if near is None else (near.neighbours, near.groups.tight_classes)
    if codes.max() < 1:
        return Examination(copies, neighbours, tight_classes)
    labels = Labels(codes, shard.device)
    evidence = class_evidence(shard, directions, own, labels)
    return Examination(
        copies, neighbours, tight_classes, *judge_splits(evidence, labels, splits, len(layers), own_accuracies)
    )


def first_equal(keys: Tensor) -> Tensor:
    """Return, for each entry or row of `keys`, the number of the first that equals it."""
    _, groups = keys.unique(return_inverse=True, dim=0 if keys.ndim > 1 else None)
    numbers = torch.arange(len(keys), device=keys.device)
    return torch.empty_like(numbers).scatter_reduce_(0, groups, numbers, "amin", include_self=False)[groups]


def _examined(x: Tensor | Sequence[Tensor], codes: Tensor | None) -> tuple[Examination, torch.device]:
    layers = [as_rows(rows) for rows in ([x] if isinstance(x, Tensor) else x)]
    if not layers or len(layers[0]) < 2:
        raise ValueError("`x` must be the rows of at least two samples, or a list of such tensors for several layers.")
    for other, name in [*((rows, "x") for rows in layers), (codes, "labels")]:
        if other is not None:
            check_same_rows(layers[0], other, name)
    if not all(rows.isfinite().all() for rows in layers):
        raise ValueError("`x` holds NaN or infinity. Leave those samples out.")
    shard, on_host = Shard.whole(len(layers[0]), layers[0].device), [rows.cpu() for rows in layers]
    originals = first_equal(torch.stack([first_equal(rows) for rows in on_host], 1))
    codes = torch.full_like(originals, -1) if codes is None else codes
    return examine(
        shard, on_host, Originals(originals, originals), torch.zeros_like(originals), codes, [math.nan], lambda _: None
    ), shard.device


class LabelErrors(NamedTuple):
    """For each sample: the probability that its label is wrong, the label to suggest, and the class that its rows
    point to if its label is not looked at."""

    probability: Tensor
    suggested: list[Any]
    predicted: list[Any]


def _as_classes(labels: Any, name: str) -> list[Any]:
    if (classes := class_labels(labels)) is None:
        raise ValueError(f"`{name}` must be integers, one-hot rows or strings, one for each sample.")
    return classes


def label_errors(x: Tensor | Sequence[Tensor], labels: Any) -> LabelErrors:
    """The probability that each label is wrong, from the rows of one layer or a list of several in order of depth.

    Above 0.5, the suggested label is the likeliest other class. The time grows with the square of the samples.

    Examples:
        >>> x = torch.eye(2).repeat(50, 1) + 0.1 * torch.randn(100, 2, generator=torch.Generator().manual_seed(0))
        >>> found = label_errors(x, ["b"] + ["b", "a"] * 49 + ["b"])
        >>> (found.probability > 0.5).nonzero().flatten().tolist(), found.suggested[0]
        ([0], 'a')
    """
    classes = _as_classes(labels, "labels")
    names = sorted(set(classes))
    if len(names) < 2:
        raise ValueError("`labels` must have at least two classes.")
    numbers = {name: number for number, name in enumerate(names)}
    codes = torch.tensor([numbers[label] for label in classes], device="cpu")
    found, device = _examined(x, codes)
    assert found.verdicts is not None
    probability, alternative, predicted, _ = found.verdicts
    suggested = alternative.where(probability > FLAGGED, codes)
    return LabelErrors(
        probability.to(device), *([names[code] for code in each.tolist()] for each in (suggested, predicted))
    )


def near_duplicates(x: Tensor | Sequence[Tensor]) -> Tensor:
    """For each sample, another of its group of copies and near copies, or -1. `x` is as for `label_errors`.

    Examples:
        >>> x = torch.randn(200, 16, generator=torch.Generator().manual_seed(0))
        >>> x[150] = x[7] + 0.01
        >>> partners = near_duplicates(x)
        >>> (partners >= 0).nonzero().flatten().tolist(), int(partners[150])
        ([7, 150], 7)
    """
    found, device = _examined(x, None)
    return found.copies.partner.to(device)


class Confusion(NamedTuple):
    """`count` samples have one of these two labels, and look like the other."""

    first: Any
    second: Any
    count: int  # type: ignore[assignment]


def confused_classes(labels: Any, predicted: Any) -> list[Confusion]:
    """The pairs of classes that are taken for each other, the most confused first.

    Examples:
        >>> confused_classes(["cat", "dog", "dog", "car"], ["dog", "cat", "dog", "dog"])
        [Confusion(first='cat', second='dog', count=2), Confusion(first='car', second='dog', count=1)]
    """
    pairs = zip(_as_classes(labels, "labels"), _as_classes(predicted, "predicted"), strict=True)
    counts = Counter(tuple(sorted(pair)) for pair in pairs if pair[0] != pair[1])
    return [
        Confusion(pair[0], pair[1], count)
        for pair, count in sorted(counts.items(), key=lambda item: (-item[1], item[0]))
    ]
