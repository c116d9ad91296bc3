"""The pass of a measurement over the whole probe: each layer's rows go straight into one matrix."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_geom.probing.layers.names import layer_modules
from lightning_geom.probing.layers.plan import Plan
from lightning_geom.probing.layers.reading import Reader
from lightning_geom.probing.layers.sketch import Sketch
from lightning_geom.probing.layers.taps import Tap
from lightning_geom.probing.runtime import Runtime
from lightning_geom.probing.samples.batches import Batch, map_tensors
from lightning_geom.probing.samples.labels import Columns, LabelFn, read_columns
from lightning_geom.probing.samples.probe import Probe


def stored_width(tap: Tap, sketch: Sketch | None) -> int:
    return tap.width if sketch is None else min(tap.width, sketch.width)


def own_batches(runtime: Runtime, plan: Plan, probe: Probe) -> range:
    """The numbers of this rank's batches. If the model itself talks to other ranks, all must run the same ones."""
    ranks, total = runtime.ranks, len(probe.counts)
    return range(total) if plan.talks_to_ranks else range(ranks.rank, total, ranks.world_size)


def _turns(runtime: Runtime, plan: Plan, probe: Probe) -> Iterator[tuple[int, Batch]]:
    """A sharded model needs as many passes on every rank, so some run a batch whose rows lie past the end."""
    own = own_batches(runtime, plan, probe)
    yield from probe.turns(own)
    if runtime.sharded and len(own) * runtime.ranks.world_size < len(probe.counts):
        yield probe.size, probe.trials[0]


def capture(
    runtime: Runtime, plan: Plan, probe: Probe, sketch: Sketch | None, label_fn: LabelFn | None, seed: int
) -> tuple[dict[str, Tensor], list[Columns]]:
    """Rows by layer, and each batch's possible labels. Both are the same on every rank."""
    ranks, modules = runtime.ranks, layer_modules(runtime.model)
    device = torch.device("cpu") if runtime.device.type == "mps" else runtime.device
    columns: dict[int, Columns] = {}

    def write(start: int, tap: Tap, batch_rows: Tensor) -> None:
        target = rows[tap.name][start : start + len(batch_rows)]
        batch_rows = batch_rows[: len(target)].to(device)
        if sketch is not None and tap.width > sketch.width:
            sketch.into(target, batch_rows)
        else:
            target.copy_(batch_rows)

    def read(start: int, count: int, batch: Any) -> None:
        if start < probe.size:
            columns[start] = read_columns(batch, count, label_fn)
        for (name, attribute), value in plan.first_state.items():
            setattr(modules[name], attribute, map_tensors(value, Tensor.clone))
        Reader(modules, plan.taps, count, partial(write, start)).read(plan.caller, plan.mask_fn, batch)

    with ranks.together(), runtime.passes(plan.caller) as run:
        # Each rank fills its own rows of a zero matrix, so a sum gathers them with no further allocation.
        new = torch.zeros if ranks.world_size > 1 else torch.empty
        rows = {t.name: new(probe.size, stored_width(t, sketch), dtype=t.dtype, device=device) for t in plan.taps}
        for start, batch in _turns(runtime, plan, probe):
            run(batch, partial(read, start, batch.count), "batch", seed, start)
        if not plan.talks_to_ranks:
            ranks.sum(list(rows.values()))
    gathered = {start: found for part in ranks.gather(columns) for start, found in part.items()}
    return rows, [gathered[start] for start in sorted(gathered)]
