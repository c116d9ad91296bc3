"""Boundary points and scores for a whole data set, shared out over ranks."""

from contextlib import closing
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch

from lightning_geom._errors import ProbeError
from lightning_geom.functional._arithmetic import full_precision
from lightning_geom.functional._boundary import Classes
from lightning_geom.functional._cloud import PointCloud
from lightning_geom.functional._labels import label_codes
from lightning_geom.functional._neighbours import Hardness, hardness
from lightning_geom.measurement.options import PassOptions
from lightning_geom.probing.capture import capture, padded_turns, stored_width
from lightning_geom.probing.labels import choose_labels
from lightning_geom.probing.plan import make_plan
from lightning_geom.probing.probe import trial_batches
from lightning_geom.probing.randomness import kept_randomness
from lightning_geom.probing.runtime import Runtime
from lightning_geom.probing.sources import Source, is_stream, open_source, split_evenly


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
    sizes = runtime.gather(len(source.indices))
    if len(set(sizes)) > 1 or sizes[0] < 2:
        raise ProbeError(f"`data` must be the same 2 or more samples on every rank, but its sizes are {sizes}.")
    return source


def scan(runtime: Runtime, data: Any, options: PassOptions) -> Scan:
    source = _open(runtime, data, options.seed)
    size, sketch = len(source.indices), options.sketch()
    trials = trial_batches(source, list(source.indices[:3]))
    plan = make_plan(
        runtime,
        trials,
        layers=options.layers or [],
        also=None,
        pooling=options.pooling,
        forward_fn=options.forward_fn,
        ragged=False,
    )
    # A module's name selects all its calls, and means the first.
    tap = plan.taps[min(1, len(plan.taps) - 1)]
    # The rows, and a centred copy that may be float64.
    need = size * stored_width(tap, sketch) * (tap.dtype.itemsize + 8)
    options.check_memory(need, "a narrower `layer`, a smaller `max_features`, `pooling`, or less `data`")

    groups = split_evenly(source.indices, source.batch_size)
    own = slice(runtime.rank, None, runtime.world_size)
    starts = list(accumulate(map(len, groups), initial=0))[own]
    with kept_randomness(runtime.device), closing(source.read(groups[own])) as batches:
        turns = padded_turns(zip(starts, batches, strict=False), len(groups), size, trials[0], runtime)
        rows, columns = capture(runtime, replace(plan, taps=[tap]), turns, size, sketch, options.label_fn, options.seed)
    labels = choose_labels([columns[start] for start in sorted(columns)], plan.model_inputs)
    if labels.classes is None:
        raise ProbeError(labels.doubt or "Found no class labels in the data. Name them with `label_fn`.")

    with full_precision():
        cloud = PointCloud(rows[tap.name])
        if not cloud.finite:
            raise ProbeError(f"{tap.name} has NaN or infinite activations.")
        share = torch.arange(size, device=cloud.rows.device).tensor_split(runtime.world_size)[runtime.rank]
        found = hardness(cloud, Classes(label_codes(labels.classes, cloud.rows)), share)
    parts = runtime.gather([column.cpu() for column in found])
    return Scan(source, tap.name, labels.classes, Hardness(*map(torch.cat, zip(*parts, strict=True))))
