"""From the splits' readers to all that an audit finds. The ranks share both the pass and the search."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from lightning_geom._errors import Note, ProbeError, counted, listed
from lightning_geom.auditing import items
from lightning_geom.auditing.classes import JoinedClasses, join_classes
from lightning_geom.auditing.effort import Effort, Progress
from lightning_geom.auditing.equality import find_originals
from lightning_geom.auditing.splits import SplitReader, SplitRows
from lightning_geom.functional._arithmetic import full_precision
from lightning_geom.functional._audit import Examination, examine
from lightning_geom.functional._boundary import Classes
from lightning_geom.functional._cloud import PointCloud
from lightning_geom.functional._labels import label_codes
from lightning_geom.functional._neighbours import Hardness, hardness
from lightning_geom.functional._shards import Shard
from lightning_geom.probing.samples.class_names import ClassNames

_WEAK_AGREEMENT = 0.65
_TOO_LARGE = (
    "An exact search of {:,} samples would take too long here, so labels are scored by the linear fits alone, and only "
    "exact copies are found. A GPU searches ten times as many, or audit a part of the data"
)
_AUGMENTED = (
    "The samples of {!r} are augmented at random, so copies look different and labels less clear. "
    "Pass the same data with the transform that validation has"
)
_MEMORISED = (
    "The network may have memorised the labels of {!r}, so they were also judged from its input alone. "
    "A pretrained network that has not seen these labels may find more errors."
)
_UNJUDGED = (
    "The labels of {!r} could not be judged. The network fits them so well that it may have memorised the wrong ones "
    "too, and its input alone tells the classes apart too poorly. Audit an earlier checkpoint, or use a pretrained "
    "network that has not seen these labels. If it does as well on held-out data, add those as a split"
)
_HIDDEN = (
    "The model gets the same input from different samples ({:,} in all), as after a crop, a truncation or an unknown "
    "script. Among those, near copies could not be looked for. Give the model whole samples"
)
_TIGHT = (
    "Most samples of {} lie as close together as near copies do. They were not flagged as copies, since a class can be "
    "that tight by nature. If each is one clip or burst, split the data by class or audit them without labels."
)


@dataclass(frozen=True)
class Examined:
    """All that an audit found. Its samples are the usable ones of all splits, in order.

    Attributes:
        starts: The number of each split's first sample, and last their total.
        boundaries: By split, its boundary points among its own usable samples, if they were searched for.
        warnings: What makes the results less reliable.
        remarks: What could not be audited by the nature of the data.
    """

    splits: list[SplitRows]
    starts: list[int]
    layers: list[str]
    classes: JoinedClasses
    found: Examination
    boundaries: dict[str, Hardness]
    warnings: list[Note]
    remarks: list[str]


@full_precision()
def _boundary_points(split: SplitRows, codes: Tensor) -> Hardness | None:
    """Return a split's boundary points, and free its rows for that. Each rank holds this one layer whole."""
    rows, shard = split.scanned_rows, split.shard
    split.scanned_rows = None
    labelled = (codes >= 0).nonzero()[:, 0]
    if rows is None or len(codes[labelled].unique()) < 2:
        return None
    rows = shard.joined(rows)
    cloud = PointCloud((rows if len(labelled) == len(codes) else rows[labelled]).to(shard.device))
    own = torch.arange(len(labelled), device=shard.device).tensor_split(shard.peers.world_size)[shard.peers.rank]
    found = hardness(cloud, Classes(label_codes(codes[labelled].tolist(), cloud.rows)), own)

    def of_all_samples(parts: Sequence[Tensor]) -> Tensor:
        column = torch.cat(list(parts))
        if column.is_floating_point():
            return column.new_full(codes.shape, math.nan).index_put_((labelled,), column)
        return torch.full_like(codes, -1).index_put_((labelled,), labelled[column].where(column >= 0, -1))

    return Hardness(*map(of_all_samples, zip(*shard.peers.gather([column.cpu() for column in found]), strict=True)))


def _common_layers(splits: Sequence[SplitRows]) -> tuple[list[str], list[Note]]:
    """Return the layers whose rows are equally wide in all splits, and a warning if there are others."""
    widths = {
        name: [split.rows[name].shape[1] if name in split.rows else None for split in splits] for name in splits[0].rows
    }
    uneven = [name for name, found in widths.items() if len(set(found)) > 1]
    if not uneven:
        return list(widths), []
    sizes = " and ".join(
        f"{width or 'none'} in {split.name!r}" for split, width in zip(splits, widths[uneven[0]], strict=True)
    )
    problem = f"The splits differ in shape: {uneven[0]} has a width of {sizes}"
    if len(uneven) == len(widths):
        raise ProbeError(f"{problem}. Prepare them in the same way, set `pooling`, or audit them one at a time.")
    text = (
        f"{problem}. They are compared without {listed(uneven)}, and copies may be missed. Prepare them in the same way"
    )
    return [name for name in widths if name not in uneven], [Note(text)]


def _left_out(split: SplitRows) -> list[Note]:
    if not split.problems:
        return []
    sample, problem = next(iter(split.problems.items()))
    text = (
        f"Some samples of {split.name!r} are left out: {counted(len(split.problems), 'sample')}, the first at index "
        f"{split.source.indices[sample]} ({problem}). The column `problem` names them all"
    )
    return [Note(text)]


def _weak_rows(found: Examination, codes: Tensor) -> list[str]:
    if found.verdicts is None:
        return []
    agreement = float((found.verdicts.predicted == codes)[codes >= 0].double().mean())
    text = (
        f"These layers predict only {agreement:.0%} of the labels. Unless the others really are wrong, the flags "
        "mostly mark hard samples, and a stronger network would tell more."
    )
    return [text] if agreement < _WEAK_AGREEMENT else []


def _doubts(found: Examination, splits: Sequence[SplitRows], classes: JoinedClasses) -> list[str]:
    remarks = [_MEMORISED.format(splits[k].name) for k in found.memorised if k not in found.unjudged]
    if found.tight_classes:
        remarks.append(_TIGHT.format(listed([repr(classes.names[code]) for code in found.tight_classes])))
    return remarks + _weak_rows(found, classes.codes)


def examine_splits(
    readers: Sequence[SplitReader], class_names: ClassNames, effort: Effort, say: Callable[[str], object] | None
) -> Examined:
    """Run the model on all splits, and examine their rows. Every rank must call it."""
    runtime = readers[0].reader.runtime
    ranks = runtime.ranks
    warnings = [
        Note(_AUGMENTED.format(each.name)) for each in readers if ranks.broadcast(items.is_augmented(each.source))
    ]
    progress = Progress(readers, effort, say)
    splits, boundaries = [], {}
    for each in readers:
        read = partial(each.read, effort.most_features, effort.scans[each.name], progress.after_batch)
        splits.append(each.reader.with_retry(read))
        warnings += _left_out(splits[-1])
    progress.finish_pass()
    layers, uneven = _common_layers(splits)
    starts = list(accumulate((split.shard.count for split in splits), initial=0))
    # `label_fn` may give other classes than the data sets list.
    classes = join_classes(splits, class_names, runtime.model, uses_lists=readers[0].reader.options.label_fn is None)
    for split, codes in zip(splits, classes.codes.tensor_split(starts[1:-1]), strict=True):
        if (points := _boundary_points(split, codes)) is not None:
            boundaries[split.name] = points

    numbers = torch.cat([split.shard.numbers + start for split, start in zip(splits, starts, strict=False)])
    shard = Shard(numbers, starts[-1], ranks, splits[0].shard.device)
    rows = [
        splits[0].rows.pop(name) if len(splits) == 1 else torch.cat([split.rows.pop(name) for split in splits])
        for name in layers
    ]
    split_numbers = torch.cat([torch.full_like(split.usable, number) for number, split in enumerate(splits)])
    originals = find_originals(splits, starts)
    own_accuracies = [split.own_accuracy for split in splits]
    with progress.bar("searching", len(numbers) * shard.count, "pairs") as bar:
        found = examine(
            shard,
            rows,
            originals,
            split_numbers,
            classes.codes,
            own_accuracies,
            bar.update if effort.searches else None,
        )
    warnings += uneven + [Note(_UNJUDGED.format(splits[number].name)) for number in found.unjudged]
    if hidden := int(originals.are_hidden().sum()):
        warnings.append(Note(_HIDDEN.format(hidden)))
    if not effort.searches:
        warnings.append(Note(_TOO_LARGE.format(shard.count)))
    remarks = classes.remarks + _doubts(found, splits, classes)
    if skipped := [repr(split.name) for split in splits if split.labels.classes and not effort.scans[split.name]]:
        remarks.append(
            f"The boundary points of {listed(skipped)} would take too much time or memory, and are left out."
        )
    return Examined(splits, starts, layers, classes, found, boundaries, warnings, remarks)
