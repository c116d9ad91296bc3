"""The probe: the fixed samples that every measurement runs on."""

import math
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import accumulate, islice
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_geom._errors import ProbeError
from lightning_geom.probing.samples.packed_texts import Text, count_texts, padded_batch, split_texts
from lightning_geom.probing.samples.padded_samples import more_padded_sample
from lightning_geom.probing.samples.samplers import shuffled
from lightning_geom.probing.samples.sources import split_evenly
from lightning_geom.runtime.batches import Batch, image_lists, label_fields, main_field, primary, tensors
from lightning_geom.runtime.ranks.group import Ranks

# Batches of about equal size, of exactly the loader's size, or of one sample. Some models accept only the loader's own
# batch size, and some sort a batch unless it holds a single sample.
Batching = Literal["even", "full", "single"]


def _checksum(batch: Batch) -> float:
    dense = [x for x in tensors(batch.load()) if x.layout == torch.strided and not (x.is_complex() or x.is_nested)]
    return sum(float(tensor.cpu().double().abs().nansum()) for tensor in dense)


def _label_width(batch: Any) -> int:
    widths = [0]
    for labels in label_fields(batch).values():
        if isinstance(labels, Tensor) and labels.layout == torch.strided and labels.numel() and not labels.is_nested:
            is_classes = labels.ndim == 1 and not (labels.is_floating_point() or labels.is_complex())
            widths.append(int(labels.cpu().long().max()) + 1 if is_classes else math.prod(labels.shape[1:]))
    return max(widths)


def are_packed(batches: list[Batch]) -> bool:
    return any(count_texts(batch.data) for batch in batches)


def _unpacked(packed: list[Batch], size: int) -> tuple[list[Batch], list[Batch]]:
    """Return batches of up to `size` of the texts, with one in each row and no more tokens than before, and trials."""
    loaded = [batch.load() for batch in packed]
    texts = [text for batch in loaded for text in split_texts(batch)]
    texts = [texts[position] for position in sorted(islice(shuffled(len(texts), 0), size))]
    longest = max((len(text["position_ids"]) for text in texts), default=1)
    batch_size = max(batch["position_ids"].numel() for batch in loaded) // longest
    by_length = sorted(texts, key=lambda text: len(text["position_ids"]))

    def batches(groups: list[list[Text]]) -> list[Batch]:
        return [Batch(padded_batch(each), len(each), transferred=packed[0].transferred) for each in groups if each]

    # The trials are short, and padded unless all texts are equally long.
    trials = [by_length[:2], [*by_length[:2], *by_length[2:][len(texts) // 2 - 1 :][:1]]]
    return batches(split_evenly(texts, batch_size)), batches(trials)


@dataclass
class Probe:
    """Batches in a fixed order, of which the first `size` samples count.

    Attributes:
        counts: The number of samples in each batch.
        trials: The batches on which the model is studied. They are small ones if possible.
        example: The first batch.
        shapes: Those of the main input in all batches, without the first axis.
        identity: Tells whether a resumed run has the same samples.
        bytes: The size of all batches.
        batches: This rank's batches, by number.
        drawn_as: The batching and the batch size that give these batches again.
        padded_trial: A batch with padding, if `trials` have none and the probe does.
        has_image_lists: Whether a batch holds its images as a list, and not stacked.
        label_width: The number of outputs that its labels call for, or 0 if it has none in a usual place.
        class_names: By class number, those that the data set lists.
        indices: Each sample's index in the data set, if each is one of its items.
    """

    counts: list[int]
    size: int
    trials: list[Batch]
    example: Batch
    shapes: set[tuple[int, ...]]
    identity: str = ""
    bytes: int = 0
    batches: dict[int, Batch] = field(default_factory=dict)
    drawn_as: tuple[Batching, int] | None = None
    padded_trial: Batch | None = None
    has_image_lists: bool = False
    label_width: int = 0
    class_names: dict[int, str] = field(default_factory=dict)
    indices: list[Any] = field(default_factory=list)

    @classmethod
    def of(cls, batches: list[Batch], size: int, origin: str, trials: list[Batch] | None = None) -> "Probe":
        """Return the probe of the first `size` samples of `batches`. `origin` is for the error if there are too few."""
        if are_packed(batches):
            batches, trials = _unpacked(batches, size)
        counts = [batch.count for batch in batches]
        size = min(sum(counts), size)
        if size < 2:
            raise ProbeError(f"Geometry needs at least 2 samples, and {origin} gave {sum(counts)}. Pass more data.")
        padded = None
        if trials is None:
            trials = list({batch.count: batch for batch in batches}.values())[:2]
            padded = more_padded_sample(batches, trials)
        lists = [
            image_lists(batch.data, batch.count if batch.rows is None else batch.total) for batch in batches + trials
        ]
        if all(lists):
            inputs = [image for found in lists for image in found[0]]
        else:
            inputs = [found[0] for batch in batches + trials if (found := tensors(main_field(primary(batch.data))))]
        return cls(
            counts=counts,
            size=size,
            trials=trials,
            example=batches[0],
            shapes={tuple(tensor.shape[1:]) for tensor in inputs if not tensor.is_nested},
            identity=f"{size} {_checksum(trials[0]):.6g}",
            bytes=sum(batch.bytes for batch in batches),
            batches=dict(enumerate(batches)),
            padded_trial=None if padded is None else batches[padded[0]],
            has_image_lists=all(lists),
            label_width=max(map(_label_width, {id(batch.data): batch.data for batch in batches}.values())),
        )

    @property
    def fingerprint(self) -> str:
        return f"{zlib.crc32(self.identity.encode()):08x}"

    @property
    def has_images_of_mixed_sizes(self) -> bool:
        return self.has_image_lists and len(self.shapes) > 1

    @property
    def planning_batches(self) -> list[Batch]:
        """The trials, of which the padded one takes the place of one."""
        if self.padded_trial is None:
            return self.trials
        others = [trial for trial in self.trials if trial.count != self.padded_trial.count]
        return [*others[:1], self.padded_trial]

    def _read(self, numbers: range) -> Iterable[Batch]:
        return (self.batches[number] for number in numbers)

    def positioned(self, numbers: range) -> Iterator[tuple[int, Batch]]:
        """Yield these batches, each with the position of its first sample."""
        positions = list(accumulate(self.counts, initial=0))
        return zip((positions[number] for number in numbers), self._read(numbers), strict=True)

    def outline(self) -> "Probe":
        """Return what every rank needs in order to plan."""
        trials = [trial.compact() for trial in self.trials]
        padded = self.padded_trial and self.padded_trial.compact()
        return replace(self, trials=trials, padded_trial=padded, example=self.example.compact(), batches={})

    def first_ranks_batch(self, ranks: Ranks, number: int) -> Batch:
        """Return one of the first rank's batches on every rank."""
        if ranks.world_size == 1:
            return self.batches[number]
        sent = ranks.broadcast(self.batches[number].compact() if ranks.rank == 0 else self.example)
        return self.batches[number] if ranks.rank == 0 else sent

    def scatter(self, ranks: Ranks, to_all: bool) -> None:
        """Send batch k from the first rank to rank k modulo their number, or `to_all`. Their loaders need not agree."""
        total = len(self.counts)
        if ranks.world_size == 1:
            return
        if to_all:
            self.batches |= {number: self.first_ranks_batch(ranks, number) for number in range(total)}
            return
        for first in range(0, total, ranks.world_size):
            parts: list[dict[int, Batch]] = [{} for _ in range(ranks.world_size)]
            if ranks.rank == 0:
                for number in range(first + 1, min(first + ranks.world_size, total)):
                    parts[number - first][number] = self.batches[number].compact()
            self.batches |= ranks.scatter(parts)
