"""Boundary points and scores for a whole data set, shared out over ranks."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from lightning_geom._errors import ProbeError
from lightning_geom.functional._arithmetic import full_precision
from lightning_geom.functional._boundary import Classes
from lightning_geom.functional._cloud import PointCloud
from lightning_geom.functional._labels import label_codes
from lightning_geom.functional._neighbours import Hardness, hardness
from lightning_geom.measurement.data import Data
from lightning_geom.measurement.faults import Faults
from lightning_geom.measurement.options import Options
from lightning_geom.measurement.state import State
from lightning_geom.measurement.tracker import Tracker
from lightning_geom.probing.layers.capture import stored_width
from lightning_geom.probing.runtime import Runtime
from lightning_geom.probing.samples.probe import WholeSet
from lightning_geom.probing.samples.sources import Source, is_stream, open_source


@dataclass
class Scan:
    """Row k is sample `source.indices[k]`, and the indices in `points` are row numbers."""

    source: Source
    layer: str
    classes: list[Any]
    points: Hardness

    @property
    def order(self) -> list[int]:
        """Row numbers, hardest first, and those with no score last."""
        return self.points.score.nan_to_num(-1.0).argsort(descending=True, stable=True).tolist()


def _open(runtime: Runtime, data: Any, seed: int) -> Source:
    source = None if is_stream(data) else open_source(data, seed)
    if source is None or source.ready_batched:
        raise ProbeError("A scan names samples by index, so `data` must be a batch or a map-style data set of samples.")
    sizes = runtime.ranks.gather(len(source.indices))
    if len(set(sizes)) > 1 or sizes[0] < 2:
        raise ProbeError(f"`data` must be the same 2 or more samples on every rank, but its sizes are {sizes}.")
    return source


def scan(runtime: Runtime, data: Any, split: str | None, options: Options, faults: Faults) -> Scan:
    source, ranks = _open(runtime, data, options.seed), runtime.ranks
    whole = Data(partial(WholeSet, source), "`data`", split, can_rebatch=True)
    tracker = Tracker._of(runtime, whole, options, State(), faults)
    (tap,), size = tracker._prepare().plan.taps, len(source.indices)
    # The rows, and a centred copy that may be float64.
    need = size * stored_width(tap, options.sketch()) * (tap.dtype.itemsize + 8)
    options.check_memory(need, "a narrower `layer`, a smaller `max_features`, `pooling`, or less `data`")
    rows, _, labels = tracker._capture(options.sketch())
    if labels.classes is None:
        raise ProbeError("Found no class labels in the data. Name them with `label_fn`.")

    with full_precision():
        cloud = PointCloud(rows[tap.name])
        if not cloud.finite:
            raise ProbeError(f"{tap.name} has NaN or infinite activations.")
        share = torch.arange(size, device=cloud.rows.device).tensor_split(ranks.world_size)[ranks.rank]
        found = hardness(cloud, Classes(label_codes(labels.classes, cloud.rows)), share)
    parts = runtime.ranks.gather([column.cpu() for column in found])
    return Scan(source, tap.name, labels.classes, Hardness(*map(torch.cat, zip(*parts, strict=True))))
