"""The table of an audit, with a row for each sample."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from lightning_geom.auditing import items
from lightning_geom.auditing.cleaning import Table, reasons
from lightning_geom.auditing.examining import Examined
from lightning_geom.auditing.splits import SplitRows
from lightning_geom.functional._label_noise import Verdicts
from lightning_geom.functional._memorising import FLAGGED
from lightning_geom.functional._neighbours import Hardness

_NO_BOUNDARY = {
    "farthest_intra_index": -1,
    "farthest_intra_distance": math.nan,
    "closest_inter_index": -1,
    "closest_inter_distance": math.nan,
    "closest_inter_label": "",
    "score": math.nan,
}
# What a sample that is left out has in each column but those of names.
_MISSING = {
    "label_error_probability": math.nan,
    "is_label_error": False,
    "suggested_label": None,
    "is_duplicate": False,
    "is_leak": False,
    "duplicate_split": "",
    "duplicate_index": -1,
    "duplicate_score": math.nan,
    "duplicate_group": -1,
    "shares_file": False,
    **_NO_BOUNDARY,
}


def usable_indices(split: SplitRows) -> list[Any]:
    return [split.source.indices[sample] for sample in split.usable.tolist()]


def _picked(values: Sequence[Any], numbers: Tensor, nothing: Any) -> list[Any]:
    return [values[number] if number >= 0 else nothing for number in numbers.tolist()]


def boundary_columns(split: SplitRows, points: Hardness) -> Table:
    """Return a scan's columns for the usable samples of a split."""
    indices = usable_indices(split)
    return {
        "farthest_intra_index": _picked(indices, points.farthest_intra_index, -1),
        "farthest_intra_distance": points.farthest_intra.tolist(),
        "closest_inter_index": _picked(indices, points.closest_inter_index, -1),
        "closest_inter_distance": points.closest_inter.tolist(),
        "closest_inter_label": _picked(split.usable_labels() or [], points.closest_inter_index, ""),
        "score": points.score.tolist(),
    }


def _label_columns(examined: Examined, verdicts: Verdicts) -> Table:
    classes = examined.classes
    alternatives = verdicts.alternative.tensor_split(examined.starts[1:-1])
    return {
        "label_error_probability": verdicts.probability.tolist(),
        "is_label_error": (verdicts.probability > FLAGGED).tolist(),
        "suggested_label": [
            label
            for own, codes in zip(classes.own_labels, alternatives, strict=True)
            for label in _picked(own, codes, None)
        ],
    }


def _copy_columns(examined: Examined) -> Table:
    copies, splits = examined.found.copies, examined.splits
    return {
        "is_duplicate": copies.is_duplicate.tolist(),
        "is_leak": copies.is_leak.tolist(),
        "duplicate_split": _picked(
            [split.name for split in splits for _ in range(split.shard.count)], copies.partner, ""
        ),
        "duplicate_index": _picked([index for split in splits for index in usable_indices(split)], copies.partner, -1),
        "duplicate_score": copies.score.tolist(),
    }


def _all_boundary_columns(examined: Examined) -> Table:
    columns: Table = {name: [] for name in _NO_BOUNDARY}
    for split in examined.splits:
        points = examined.boundaries.get(split.name)
        own = {} if points is None else boundary_columns(split, points)
        for name, nothing in _NO_BOUNDARY.items():
            columns[name] += own.get(name, [nothing] * split.shard.count)
    return columns


def _group_numbers(leaders: Tensor) -> Tensor:
    """Number the groups of copies from 0, and give -1 to a sample that has no copy."""
    has_copies = leaders.bincount(minlength=len(leaders)) > 1
    return (has_copies.cumsum(0) - 1)[leaders].where(has_copies[leaders], -1)


def _share_files(examined: Examined, groups: Sequence[int]) -> list[bool]:
    """Return which samples are read from the same file as another, through a link or by being listed twice."""
    samples = ((split.source, index) for split in examined.splits for index in usable_indices(split))
    paths = [items.path(*sample) if group >= 0 else None for sample, group in zip(samples, groups, strict=True)]
    real = [path and os.path.realpath(path) for path in paths]
    counts = Counter(real)
    return [path is not None and counts[path] > 1 for path in real]


def _given_labels(split: SplitRows) -> list[Any]:
    """Return a label for every sample. One that could not be read came with another's."""
    labels = dict(zip(split.usable.tolist(), split.usable_labels() or (), strict=False))
    return [labels.get(sample) for sample in range(len(split.source.indices))]


def sample_table(examined: Examined) -> Table:
    """Return the columns of `Audit.samples`."""
    splits, classes = examined.splits, examined.classes
    verdicts, copies = examined.found.verdicts, examined.found.copies
    problems = [split.problems.get(sample, "") for split in splits for sample in range(len(split.source.indices))]
    table: Table = {
        "split": [split.name for split in splits for _ in range(len(split.source.indices))],
        "index": [index for split in splits for index in split.source.indices],
    }

    def add(of_usable_samples: Table) -> None:
        for name, column in of_usable_samples.items():
            values = iter(column)
            table[name] = [_MISSING.get(name, "") if problem else next(values) for problem in problems]

    if classes.labels:
        table["label"] = [label for split in splits for label in _given_labels(split)]
    add({} if verdicts is None else _label_columns(examined, verdicts))
    add(_copy_columns(examined))
    add({} if verdicts is None else _all_boundary_columns(examined))
    by_name: Table = {}
    if classes.names != list(map(str, classes.labels)):
        add({"class": (names := _picked(classes.names, classes.codes, ""))})
        by_name["duplicate_class"] = _picked(names, copies.partner, "")
    if verdicts is not None:
        by_name["suggested_class"] = _picked(classes.names, verdicts.alternative, "")
    if any(split.source.file_name(split.source.indices[0]) for split in splits):
        table["file"] = [split.source.file_name(index) or "" for split in splits for index in split.source.indices]
        files = [file for file, problem in zip(table["file"], problems, strict=True) if not problem]
        by_name["duplicate_file"] = _picked(files, copies.partner, "")
    if any(problems):
        table["problem"] = problems
    groups = _group_numbers(copies.group).tolist()
    add(by_name | {"duplicate_group": groups})
    if "file" in table:
        add({"shares_file": _share_files(examined, groups)})
    why = reasons(table, FLAGGED)
    return table | {"keep": [not reason for reason in why], "reason": why}
