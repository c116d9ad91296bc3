"""Which samples to drop, at any threshold for the probability of a wrong label."""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import compress
from typing import Any, NamedTuple

Table = dict[str, list[Any]]

_ALWAYS = 2.0  # Above every threshold. JSON has no infinity.


class Rule(NamedTuple):
    """The sample in `row` is dropped at the thresholds from `start` up to, but without, `end`."""

    row: int
    reason: str
    start: float
    end: float


def _have_labels(samples: Table) -> list[bool]:
    """Return which samples have a label. Just those get a suggestion, whatever number marks the others."""
    return [bool(name) for name in samples.get("suggested_class", [""] * len(samples["split"]))]


def training_split(samples: Table) -> str:
    """Return the split that loses its doubtful labels. Many of those are only hard, and a test needs hard samples."""
    names: list[str] = list(dict.fromkeys(compress(samples["split"], _have_labels(samples))))
    names = names or list(dict.fromkeys(samples["split"]))
    return next((name for name in names if "train" in name.lower()), names[0])


def rules(samples: Table) -> Iterator[Rule]:
    """Yield the rules for all samples. Those of one sample do not overlap."""
    splits, training = samples["split"], training_split(samples)
    chances = samples.get("label_error_probability", [math.nan] * len(splits))
    # A sample is dropped for its label at thresholds below this.
    limits = [p if split == training and p > 0 else 0.0 for split, p in zip(splits, chances, strict=True)]
    yield from (Rule(row, "unreadable", 0.0, _ALWAYS) for row, text in enumerate(samples.get("problem", ())) if text)
    yield from (Rule(row, "wrong label", 0.0, limit) for row, limit in enumerate(limits) if limit)
    groups = defaultdict(list)
    for row, group in enumerate(samples["duplicate_group"]):
        if group >= 0:
            groups[group].append(row)
    order = {name: number for number, name in enumerate(dict.fromkeys([training, *splits]))}
    have_labels = _have_labels(samples)

    def rank(row: int) -> tuple[bool, int, float]:
        return not have_labels[row], order[splits[row]], 0 if math.isnan(chances[row]) else chances[row]

    for members in groups.values():
        best, *others = sorted(members, key=rank)
        # A copy goes only where one before it stays, so that a wrong label does not cost a group its right one.
        replaced_from = limits[best]
        for row in others:
            reason = "duplicate" if splits[row] == splits[best] else "leak"
            yield Rule(row, reason, max(replaced_from, limits[row]), _ALWAYS)
            replaced_from = min(replaced_from, limits[row])


def reasons(samples: Table, threshold: float) -> list[str]:
    """Return why each sample is dropped, or "" if it is kept."""
    found = [""] * len(samples["split"])
    for rule in rules(samples):
        if rule.start <= threshold < rule.end:
            found[rule.row] = rule.reason
    return found
