"""Drawing the probe: the fixed samples that every measurement runs on."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch

from lightning_geom._errors import ProbeError
from lightning_geom.functional._arithmetic import seeded
from lightning_geom.probing.batches import main_field, primary, tensors
from lightning_geom.probing.labels import LabelFn, choose_labels, read_columns
from lightning_geom.probing.runtime import Runtime
from lightning_geom.probing.sources import Batch, Source, is_stream, open_source, read_stream, split_evenly

_CLASS_MEMBERS = 4
# Without a list of labels, this many probes' worth of samples is read to find class mates.
_POOL = 16


@dataclass
class Probe:
    """Batches in probe order, of which the first `size` samples count.

    `batches` holds None where another rank runs the batch. `trials` are small batches of different
    sizes, which show where each layer keeps its batch axis.
    """

    batches: list[Batch | None]
    counts: list[int]
    size: int
    trials: list[Batch]
    origin: str
    ragged: bool = False
    identity: str = ""  # Tells whether a resumed run has the same samples.

    @classmethod
    def of(cls, batches: list[Batch], size: int, origin: str, trials: list[Batch] | None = None) -> "Probe":
        counts = [batch.count for batch in batches]
        if min(sum(counts), size) < 2:
            raise ProbeError(f"Geometry needs at least 2 samples, and {origin} gave {sum(counts)}. Pass more data.")
        trials = trials or list({batch.count: batch for batch in batches}.values())[:2]
        shapes = {
            tuple(tensor.shape[1:])
            for batch in batches + trials
            for tensor in tensors(main_field(primary(batch.data)))[:1]
        }
        size = min(sum(counts), size)
        checksum = sum(float(t.double().abs().nansum()) for t in tensors(trials[0].load()) if not t.is_complex())
        return cls(list(batches), counts, size, trials, origin, len(shapes) > 1, f"{size} {checksum:.6g}")

    def own_batches(self) -> Iterator[tuple[int, Batch]]:
        """This rank's batches, each with the position of its first sample."""
        starts = accumulate(self.counts, initial=0)
        return ((start, batch) for start, batch in zip(starts, self.batches, strict=False) if batch is not None)


def take_batches(batches: Iterable[Batch], size: int) -> list[Batch]:
    taken, count = [], 0
    for batch in batches:
        taken.append(batch)
        count += batch.count
        if count >= size:
            break
    return taken


def trial_batches(source: Source, indices: list[Any]) -> list[Batch]:
    if source.ready_batched:
        return list(source.read([indices[:1]]))
    sizes = (1,) if source.batch_size == 1 else (2, 3)
    return list(source.read([indices[:size] for size in sizes if size <= len(indices)]))


def _labels_of(batches: Iterable[Batch], label_fn: LabelFn | None) -> list[Any] | None:
    try:
        return choose_labels([read_columns(batch.load(), batch.count, label_fn) for batch in batches]).classes
    except Exception:
        # `label_fn` is written for batches after the transfer hooks. The measurement reports real errors.
        return None


def _with_class_mates(source: Source, order: list[int], size: int, label_fn: LabelFn | None) -> list[int]:
    """Positions drawn so that the classes present have several members each."""
    listed = source.known_labels() if label_fn is None else None
    labels: list[Any] | None
    if listed is not None:
        labels = [listed[source.indices[position]] for position in order]
    else:
        groups = split_evenly([source.indices[position] for position in order[: _POOL * size]], source.batch_size)
        labels = _labels_of(source.read(groups), label_fn)
    members = defaultdict(list)
    for position, label in zip(order, labels or [], strict=False):
        members[label].append(position)
    full_first = sorted(members.values(), key=lambda group: -min(len(group), _CLASS_MEMBERS))
    preferred = [position for group in full_first if len(group) > 1 for position in group[:_CLASS_MEMBERS]]
    return list(dict.fromkeys(preferred + order[: 2 * size]))[:size]


def draw_probe(data: Any, size: int, seed: int, label_fn: LabelFn | None, origin: str) -> Probe:
    if is_stream(data):
        with closing(read_stream(data, seed)) as stream:
            return Probe.of(take_batches(stream, size), size, f"the start of {origin}")
    source = open_source(data, seed)
    total = len(source.indices)
    shuffled = torch.randperm(total, generator=seeded("probe", seed), device="cpu")
    if source.ready_batched:
        groups = [[source.indices[position]] for position in shuffled[:size].tolist()]
        with closing(source.read(groups)) as stream:
            return Probe.of(take_batches(stream, size), size, origin)

    def read(positions: list[int]) -> tuple[list[Any], list[Batch]]:
        indices = [source.indices[position] for position in sorted(positions)]
        return indices, list(source.read(split_evenly(indices, source.batch_size)))

    indices, batches = read(shuffled[:size].tolist())
    labels = _labels_of(batches, label_fn) if total > size else None
    if labels is not None and len(set(labels)) * _CLASS_MEMBERS > size >= 2 * _CLASS_MEMBERS:
        indices, batches = read(_with_class_mates(source, shuffled.tolist(), size, label_fn))
    probe = Probe.of(batches, size, origin, trial_batches(source, indices))
    probe.identity += f" {seeded(indices).initial_seed()}"
    return probe


def deal(probe: Probe | None, runtime: Runtime) -> Probe:
    """Deal the first rank's probe out to all ranks, so that their loaders need not agree."""
    if runtime.world_size == 1:
        assert probe is not None
        return probe

    def plain(batch: Batch) -> Batch:
        return Batch(batch.load(), batch.count)

    shared = runtime.broadcast(probe and replace(probe, batches=[], trials=[plain(trial) for trial in probe.trials]))
    assert shared is not None
    for number in range(len(shared.counts)):
        whole = probe.batches[number] if probe else None
        batch = runtime.broadcast(whole and plain(whole))
        shared.batches.append(batch if number % runtime.world_size == runtime.rank else None)
    return shared
