"""Drawing the probe from a batch, a data set or a loader, and reading a whole data set as one."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Any

from lightning_geom._errors import ProbeError, attempt
from lightning_geom.functional._arithmetic import seeded
from lightning_geom.probing.samples.class_names import listed_names
from lightning_geom.probing.samples.labels import LabelFn, choose_labels, read_columns
from lightning_geom.probing.samples.padded_samples import more_padded_sample
from lightning_geom.probing.samples.probe import Batching, Probe, are_packed
from lightning_geom.probing.samples.samplers import index_key, shuffled
from lightning_geom.probing.samples.sources import Source, is_iterable_only, open_source, read_iterable, split_evenly
from lightning_geom.runtime.batches import Batch, count_samples
from lightning_geom.runtime.ranks.group import Ranks

_SAMPLES_PER_CLASS = 4
# Without a list of labels, at most this many times `probe_size` samples are read to find several of each class.
_MOST_ROUNDS = 16
# A whole data set is searched for a padded sample only this far.
_SEARCHED_SAMPLES = 256


@dataclass(frozen=True)
class Draw:
    """What to draw. `check_bytes` raises if a probe of that many bytes is too large."""

    size: int
    seed: int
    label_fn: LabelFn | None
    origin: str
    batching: Batching
    check_bytes: Callable[[int], None]

    def take(self, batches: Generator[Batch, None, None], expected: int = 0) -> list[Batch]:
        """Return batches up to the probe's size. If `expected` samples would be too large, the first batch tells."""
        taken: list[Batch] = []
        count = 0
        held = 0
        with closing(batches):
            for batch in batches:
                taken.append(batch)
                count += batch.count
                held += batch.bytes
                self.check_bytes(held * max(count, expected) // max(count, 1))
                if count >= self.size:
                    break
        return taken


def _groups(source: Source, indices: list[Any], batching: Batching) -> list[list[Any]]:
    """Split indices into those of each batch. The last full batch is filled up with the first indices again."""
    if batching != "full":
        return split_evenly(indices, 1 if batching == "single" else source.batch_size)
    size = source.loader_batch_size
    filled = list(islice(cycle(indices), math.ceil(len(indices) / size) * size))
    return split_evenly(filled, size)


def _trial_groups(source: Source, indices: list[Any], batching: Batching) -> list[list[Any]]:
    """Return the indices of the trial batches. Two different sizes show which axis holds the samples."""
    if batching != "even" or source.batch_size == 1:
        return _groups(source, indices[: source.loader_batch_size], batching)[:1]
    if source.batch_size == 2:  # No batch may be larger than the user's.
        return [indices[:2], indices[:3][-1:]]
    return [indices[:2], indices[:5][-3:]] if len(indices) > 2 else [indices]


def _trial_batches(source: Source, indices: list[Any], batching: Batching) -> list[Batch]:
    return list(source.read(_trial_groups(source, indices, batching)))


def _padded_trial(source: Source, groups: list[list[Any]], batches: list[Batch], trials: list[Batch]) -> Batch | None:
    """Return a batch as large as the largest trial with a padded sample in it, if the trials have none."""
    if (found := more_padded_sample(batches, trials)) is None:
        return None
    number, row = found
    count = max(trial.count for trial in trials)
    if len(groups[number]) != batches[number].count or count >= batches[number].count:
        return batches[number]
    others = [index for position, index in enumerate(groups[number]) if position != row]
    (batch,) = source.read([[*others[: count - 1], groups[number][row]]])
    return batch


def _labels_of(batches: Iterable[Batch], label_fn: LabelFn | None) -> list[Any] | None:
    with attempt():  # `label_fn` is written for batches after the transfer hooks. The measurement reports real errors.
        return choose_labels([read_columns(batch.load(), batch.count, label_fn) for batch in batches]).column
    return None


def _read_labels(source: Source, order: Iterator[int], draw: Draw) -> Iterator[tuple[int, Any]]:
    """Yield positions with their labels, `draw.size` at a time, until enough classes have several samples."""
    sizes: Counter[Any] = Counter()
    for _ in range(_MOST_ROUNDS):
        positions = list(islice(order, draw.size))
        groups = split_evenly([source.indices[position] for position in positions], source.batch_size)
        labels = _labels_of(source.read(groups), draw.label_fn) or []
        sizes.update(labels)
        yield from zip(positions, labels, strict=False)
        full_classes = sum(size >= _SAMPLES_PER_CLASS for size in sizes.values())
        if not labels or full_classes * _SAMPLES_PER_CLASS >= draw.size:
            return


def _positions_by_class(source: Source, draw: Draw) -> list[int]:
    """Return positions that are drawn so that each class among them has several samples."""
    total = len(source.indices)
    order = shuffled(total, draw.seed)
    labelled: Iterable[tuple[int, Any]]
    if draw.label_fn is None and (listed := source.known_labels()) is not None:
        labelled = ((position, listed[source.indices[position]]) for position in order)
    else:
        labelled = _read_labels(source, order, draw)
    members = defaultdict(list)
    for position, label in labelled:
        members[label].append(position)
    full_first = sorted(members.values(), key=lambda group: -min(len(group), _SAMPLES_PER_CLASS))
    preferred = [position for group in full_first if len(group) > 1 for position in group[:_SAMPLES_PER_CLASS]]
    return list(dict.fromkeys([*preferred, *islice(shuffled(total, draw.seed), 2 * draw.size)]))[: draw.size]


def _read_probe(source: Source, positions: list[int], draw: Draw) -> Probe:
    indices = [source.indices[position] for position in sorted(positions)]
    trials = _trial_batches(source, indices, draw.batching)
    if trials[0].count > len(_trial_groups(source, indices, draw.batching)[0]):  # Each item holds several samples.
        groups = _groups(source, [source.indices[position] for position in positions], draw.batching)
        return Probe.of(draw.take(source.read(groups)), draw.size, draw.origin, trials)
    groups = _groups(source, indices, draw.batching)
    batches = draw.take(source.read(groups), expected=0 if are_packed(trials) else len(indices))
    if are_packed(batches):
        return Probe.of(batches, draw.size, draw.origin)
    probe = Probe.of(batches, len(indices), draw.origin, trials)
    identity = f"{probe.identity} {seeded([index_key(index) for index in indices]).initial_seed()}"
    return replace(
        probe, identity=identity, padded_trial=_padded_trial(source, groups, batches, trials), indices=indices
    )


def _draw_by_index(source: Source, draw: Draw) -> Probe:
    total = len(source.indices)
    positions = list(islice(shuffled(total, draw.seed), draw.size))
    if source.gives_batches or total == 0:
        groups = [[source.indices[position]] for position in positions]
        return Probe.of(draw.take(source.read(groups)), draw.size, draw.origin)
    if total == 1:  # One graph or one table, whose entries are the samples.
        (only,) = source.read([list(source.indices)])
        return Probe.of([Batch(only.data, count_samples(only.data))], draw.size, draw.origin)
    probe = _read_probe(source, positions, draw)
    labels = _labels_of(probe.batches.values(), draw.label_fn) if total > draw.size else None
    has_small_classes = labels is not None and len(set(labels)) * _SAMPLES_PER_CLASS > draw.size
    if has_small_classes and draw.size >= 2 * _SAMPLES_PER_CLASS:
        del probe  # Only one is held at a time.
        return _read_probe(source, _positions_by_class(source, draw), draw)
    return probe


def draw_probe(data: Any, draw: Draw, batch_size: int | None, chosen_size: int | None) -> Probe:
    """Draw a probe from a batch, a data set or a loader.

    `batch_size` is the user's, for data that come with no loader. `chosen_size` overrides it for data with an index.
    """
    if is_iterable_only(data):
        batches = draw.take(read_iterable(data, draw.seed, batch_size))
        return Probe.of(batches, draw.size, f"the start of {draw.origin}")
    source = open_source(data, draw.seed, batch_size)
    source.batch_size = chosen_size or source.batch_size
    names = {} if draw.label_fn else listed_names(data)  # That function may give other classes than the listed ones.
    return replace(_draw_by_index(source, draw), drawn_as=(draw.batching, source.batch_size), class_names=names)


class WholeSet(Probe):
    """Every sample of a source, in its order. Each rank reads its own batches when they are due, and keeps none."""

    def __init__(self, source: Source, batching: Batching, chosen_size: int | None) -> None:
        source.batch_size = chosen_size or source.batch_size
        self._source = source
        self._groups = _groups(source, list(source.indices), batching)
        first_groups = self._groups[: math.ceil(_SEARCHED_SAMPLES / len(self._groups[0]))]
        first = list(source.read(first_groups))
        trials = _trial_batches(source, list(source.indices[: source.loader_batch_size + 5]), batching)
        if first[0].count != len(self._groups[0]):
            raise ProbeError("A scan names samples by index, but an item of `data` holds several samples.")
        beginning = Probe.of(first, len(source.indices), "`data`", trials)
        super().__init__(
            counts=[len(group) for group in self._groups],
            size=len(source.indices),
            trials=trials,
            example=first[0],
            shapes=beginning.shapes,
            padded_trial=_padded_trial(source, first_groups, first, trials),
            has_image_lists=beginning.has_image_lists,
            label_width=beginning.label_width,
        )

    def _read(self, numbers: range) -> Iterable[Batch]:
        return self._source.read([self._groups[number] for number in numbers])

    def outline(self) -> Probe:
        return self

    def scatter(self, ranks: Ranks, to_all: bool) -> None:
        """Send nothing, since every rank has the source."""
