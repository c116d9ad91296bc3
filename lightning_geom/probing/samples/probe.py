"""Drawing the probe: the fixed samples that every measurement runs on."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import accumulate, cycle, islice
from typing import Any, Literal

import torch

from lightning_geom._errors import ProbeError
from lightning_geom.functional._arithmetic import seeded
from lightning_geom.probing.ranks.group import Ranks
from lightning_geom.probing.samples.batches import Batch, count_samples, main_field, primary, tensors
from lightning_geom.probing.samples.labels import LabelFn, choose_labels, read_columns
from lightning_geom.probing.samples.sources import Source, is_stream, open_source, read_stream, split_evenly

# Some models accept only the loader's own batch size, and some sort a batch unless it holds a single sample.
Batching = Literal["even", "full", "single"]

_CLASS_MEMBERS = 4
# Without a list of labels, this many probes' worth of samples is read to find class mates.
_POOL = 16


@dataclass
class Probe:
    """Batches in probe order, of which the first `size` samples count.

    `trials` are batches, small ones if possible, on which the model's computation is studied. `example` is one
    of the probe's own. `shapes` are those of the main input in all of them, without the first axis.
    """

    counts: list[int]
    size: int
    trials: list[Batch]
    example: Batch
    shapes: set[tuple[int, ...]]
    identity: str = ""  # Tells whether a resumed run has the same samples.
    batches: dict[int, Batch] = field(default_factory=dict)  # This rank's, by number.

    @classmethod
    def of(cls, batches: list[Batch], size: int, origin: str, trials: list[Batch] | None = None) -> "Probe":
        counts = [batch.count for batch in batches]
        size = min(sum(counts), size)
        if size < 2:
            raise ProbeError(f"Geometry needs at least 2 samples, and {origin} gave {sum(counts)}. Pass more data.")
        trials = trials or list({batch.count: batch for batch in batches}.values())[:2]
        inputs = [tensors(main_field(primary(batch.data))) for batch in batches + trials]
        shapes = {tuple(found[0].shape[1:]) for found in inputs if found}
        checksum = sum(float(t.double().abs().nansum()) for t in tensors(trials[0].load()) if not t.is_complex())
        return cls(counts, size, trials, batches[0], shapes, f"{size} {checksum:.6g}", dict(enumerate(batches)))

    def _read(self, numbers: range) -> Iterable[Batch]:
        return (self.batches[number] for number in numbers)

    def turns(self, numbers: range) -> Iterator[tuple[int, Batch]]:
        """These batches, each with the position of its first sample."""
        starts = list(accumulate(self.counts, initial=0))
        return zip((starts[number] for number in numbers), self._read(numbers), strict=True)

    def outline(self) -> "Probe":
        """What every rank needs in order to plan."""
        return replace(self, trials=[t.compact() for t in self.trials], example=self.example.compact(), batches={})

    def scatter(self, ranks: Ranks, own: range) -> None:
        """Give each rank its `own` batches from the first rank, so that their loaders need not agree."""
        for number in range(len(self.counts)) if ranks.world_size > 1 else ():
            batch = ranks.broadcast(self.batches[number].compact() if ranks.rank == 0 else None)
            if ranks.rank != 0 and batch is not None and number in own:
                self.batches[number] = batch


class WholeSet(Probe):
    """Every sample of a source, in its order. Each rank reads its own batches when they are due, and keeps none."""

    def __init__(self, source: Source, batching: Batching) -> None:
        self._source, self._groups = source, _groups(source, list(source.indices), batching)
        (example,) = source.read(self._groups[:1])
        trials = _trial_batches(source, list(source.indices[: source.loader_batch_size + 5]), batching)
        if example.count != len(self._groups[0]):
            raise ProbeError("A scan names samples by index, but an item of `data` holds several samples.")
        shapes = Probe.of([example, *trials], 2, "`data`").shapes
        super().__init__([len(group) for group in self._groups], len(source.indices), trials, example, shapes)

    def _read(self, numbers: range) -> Iterable[Batch]:
        return self._source.read([self._groups[number] for number in numbers])

    def outline(self) -> Probe:
        return self

    def scatter(self, ranks: Ranks, own: range) -> None:
        """Every rank has the source."""


def take_batches(batches: Iterable[Batch], size: int) -> list[Batch]:
    taken, count = [], 0
    for batch in batches:
        taken.append(batch)
        count += batch.count
        if count >= size:
            break
    return taken


def _groups(source: Source, indices: list[Any], batching: Batching) -> list[list[Any]]:
    if batching != "full":
        return split_evenly(indices, 1 if batching == "single" else source.batch_size)
    size = source.loader_batch_size
    filled = list(islice(cycle(indices), -(-len(indices) // size) * size))
    return split_evenly(filled, size)


def _trial_groups(source: Source, indices: list[Any], batching: Batching) -> list[list[Any]]:
    """Two sizes show which axis holds the samples."""
    if batching != "even" or source.batch_size == 1:
        return _groups(source, indices[: source.loader_batch_size], batching)[:1]
    return [indices[:2], indices[:5][-3:]] if len(indices) > 2 else [indices]


def _trial_batches(source: Source, indices: list[Any], batching: Batching) -> list[Batch]:
    return list(source.read(_trial_groups(source, indices, batching)))


def _labels_of(batches: Iterable[Batch], label_fn: LabelFn | None) -> list[Any] | None:
    try:
        return choose_labels([read_columns(batch.load(), batch.count, label_fn) for batch in batches]).column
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


def draw_probe(data: Any, size: int, seed: int, label_fn: LabelFn | None, origin: str, batching: Batching) -> Probe:
    if is_stream(data):
        with closing(read_stream(data, seed)) as stream:
            return Probe.of(take_batches(stream, size), size, f"the start of {origin}")
    source = open_source(data, seed)
    total = len(source.indices)
    shuffled = torch.randperm(total, generator=seeded("probe", seed), device="cpu")
    positions = shuffled[:size].tolist()
    drawn = [source.indices[position] for position in positions]
    if source.ready_batched:
        with closing(source.read([[index] for index in drawn])) as stream:
            return Probe.of(take_batches(stream, size), size, origin)
    if total == 0:
        raise ProbeError(f"Geometry needs at least 2 samples, and {origin} gave 0. Pass more data.")
    if total == 1:  # One graph or one table: its entries are the samples.
        (only,) = source.read([drawn])
        return Probe.of([Batch(only.data, count_samples(only.data))], size, origin)

    indices = [source.indices[position] for position in sorted(positions)]
    trials = _trial_batches(source, indices, batching)
    if trials[0].count > len(_trial_groups(source, indices, batching)[0]):  # Each item holds several samples.
        with closing(source.read(_groups(source, drawn, batching))) as stream:
            return Probe.of(take_batches(stream, size), size, origin, trials)

    batches = list(source.read(_groups(source, indices, batching)))
    labels = _labels_of(batches, label_fn) if total > size else None
    if labels is not None and len(set(labels)) * _CLASS_MEMBERS > size >= 2 * _CLASS_MEMBERS:
        positions = _with_class_mates(source, shuffled.tolist(), size, label_fn)
        indices = [source.indices[position] for position in sorted(positions)]
        batches, trials = (
            list(source.read(_groups(source, indices, batching))),
            _trial_batches(source, indices, batching),
        )
    probe = Probe.of(batches, len(indices), origin, trials)
    probe.identity += f" {seeded(indices).initial_seed()}"
    return probe
