"""A scan's own outputs: all samples of a split by their boundary score, and pictures of the hardest."""

import math
from collections.abc import Mapping
from typing import Any

from lightning_geom.auditing.showing import ShowFn, examples
from lightning_geom.auditing.splits import SplitRows
from lightning_geom.auditing.summary import SHOWN
from lightning_geom.auditing.table import boundary_columns, usable_indices
from lightning_geom.functional._neighbours import Hardness
from lightning_geom.storage.audit import Hardest, HardSample
from lightning_geom.storage.files import Location, csv_text, replace_file


def _hardest_first(points: Hardness) -> list[int]:
    """Return the samples in order, those with no score last."""
    return points.score.nan_to_num(-1.0).argsort(descending=True, stable=True).tolist()


def write_boundary_points(folder: Location, split: SplitRows, points: Hardness, names: Mapping[Any, str]) -> None:
    """Write `boundary_points.csv`. If the samples come from files, it also names their files and classes."""
    indices, labels = usable_indices(split), split.usable_labels() or []
    table = {"index": indices, "label": labels, **boundary_columns(split, points)}
    if split.source.file_name(indices[0]) is not None:
        own = {"file": list(map(split.source.file_name, indices)), "class": [names.get(each, each) for each in labels]}
        closest = points.closest_inter_index.tolist()
        table |= own | {
            f"closest_inter_{key}": [column[k] if k >= 0 else "" for k in closest] for key, column in own.items()
        }
    rows = list(zip(*table.values(), strict=True))
    replace_file(
        folder / "boundary_points.csv", csv_text([table, *(rows[sample] for sample in _hardest_first(points))])
    )


def hardest_samples(
    split: SplitRows, points: Hardness, step: int, names: Mapping[Any, str], show_fn: ShowFn | None
) -> Hardest:
    """Return the samples with the highest scores, each with its closest other-class and farthest same-class sample."""
    scores = points.score.tolist()
    top = [sample for sample in _hardest_first(points) if math.isfinite(scores[sample])][:SHOWN]
    triples = [(k, int(points.closest_inter_index[k]), int(points.farthest_intra_index[k])) for k in top]
    shown = examples(split, [sample for triple in triples for sample in triple], names, show_fn)
    samples = [HardSample(scores[triple[0]], *(shown[sample] for sample in triple)) for triple in triples]
    return Hardest(split.scanned, step, split.shard.count, samples)
