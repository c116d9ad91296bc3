"""Reading all samples of one split, with one plan while they stay the same."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from lightning_geom._errors import Note, ProbeError
from lightning_geom.auditing.rows import RowCollector
from lightning_geom.functional._shards import Shard
from lightning_geom.probing.data import ProbeData
from lightning_geom.probing.memory import Needs
from lightning_geom.probing.options import ReadingOptions
from lightning_geom.probing.reader import ProbeReader
from lightning_geom.probing.reading.layer_spec import LayerSpec
from lightning_geom.probing.reading.names import OneLayer
from lightning_geom.probing.reading.visiting import own_samples
from lightning_geom.probing.samples.drawing import WholeSet
from lightning_geom.probing.samples.labels import LabelChoice
from lightning_geom.probing.samples.samplers import index_key
from lightning_geom.probing.samples.sources import LoaderSource, Source, check_data, is_iterable_only, open_source
from lightning_geom.runtime.batches import tensors
from lightning_geom.runtime.passes import Runtime

ONLY_SPLIT = "data"
_USUAL_NAMES = {"train", "training", "val", "valid", "validation", "dev", "test"}
_STAND_INS = 16


def as_splits(data: Any) -> dict[str, Any]:
    """Return the user's data by split. A mapping of tensors is one batch, unless they are named like splits."""
    splits = {ONLY_SPLIT: data}
    if isinstance(data, Mapping) and data:
        are_sets = all(
            isinstance(part, Dataset | DataLoader) or hasattr(part, "column_names") for part in data.values()
        )
        are_batches = all(not isinstance(part, Tensor) and tensors(part) for part in data.values())
        if are_sets or are_batches or set(data) & _USUAL_NAMES:
            splits = {str(name): part for name, part in data.items()}
    for name, part in splits.items():
        check_data(part, "`data`" if name == ONLY_SPLIT else f"`data[{name!r}]`")
    return splits


def _are_same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    if isinstance(first, range) and isinstance(second, range):
        return first == second
    return list(map(index_key, first)) == list(map(index_key, second))


def _open(runtime: Runtime, data: Any, seed: int, batch_size: int | None) -> Source:
    source = None if is_iterable_only(data) else open_source(data, seed, batch_size, most=None)
    if source is None or source.gives_batches:
        raise ProbeError(
            "Samples are named by their index, so `data` must be a batch or a map-style data set of samples."
        )
    lengths, indices_by_rank = zip(*runtime.ranks.gather((source.length, source.indices)), strict=True)
    if len(set(lengths)) > 1 or len(source.indices) < 2:
        sizes = [len(indices) for indices in indices_by_rank]
        raise ProbeError(f"`data` must be the same 2 or more samples on every rank, but its sizes are {sizes}.")
    # A sampler of the user's own may give each rank only its part.
    if not all(_are_same(indices, source.indices) for indices in indices_by_rank):
        source.indices = sorted({index for indices in indices_by_rank for index in indices})
    if isinstance(source, LoaderSource):
        source.stand_ins = list(source.indices[:: -(-len(source.indices) // _STAND_INS)])
        source.shows_progress = False
        with runtime.ranks.together():
            source.check_batching()
    return source


@dataclass
class SplitRows:
    """What a pass over one split gave. Sample k is `source.indices[k]`.

    Attributes:
        problems: By sample, why it is left out.
        usable: The other samples, in ascending order. `shard` numbers them anew from 0.
        rows: This rank's usable rows by layer, the inputs first.
        scanned_rows: The same at the layer `scanned`, as a scan reads it, if they were kept.
        hashes: For all usable samples, a number that is the same for equal inputs.
        takes_tokens: Whether the model gets token ids.
        own_accuracy: The balanced accuracy of the model's own predictions, or NaN if it has no head for these labels.
    """

    name: str
    source: Source
    labels: LabelChoice
    problems: dict[int, str]
    usable: Tensor
    shard: Shard
    rows: dict[str, Tensor]
    scanned: str
    scanned_rows: Tensor | None
    hashes: Tensor
    takes_tokens: bool
    own_accuracy: float

    def usable_labels(self) -> list[Any] | None:
        """Return the classes of the usable samples. There may be a single class, if other splits have more."""
        column = self.labels.classes or (self.labels.column if self.labels.targets is None else None)
        return None if column is None else [column[sample] for sample in self.usable.tolist()]


class SplitReader:
    """Every rank must make the same calls.

    Args:
        role: "train" or "validation", if the data are such data of a Trainer.
        batch_size: The most for data that come with no loader.
        scanned: The layer of the boundary points. By default, the features.
    """

    def __init__(
        self,
        runtime: Runtime,
        name: str,
        data: Any,
        role: str | None,
        batch_size: int | None,
        options: ReadingOptions,
        scanned: str | None,
        warn: Callable[[Iterable[Note]], None],
    ) -> None:
        self.name = name
        self.data = data
        self._scanned = scanned
        self._open = partial(_open, runtime, data, options.seed, batch_size)
        self.source = self._open()
        whole = ProbeData(lambda *batching: WholeSet(self.source, *batching), "`data`", role, can_rebatch=True)
        options = options.at([*(options.selectors or ()), OneLayer(scanned)])
        self._new_reader = partial(ProbeReader, runtime, whole, options, lambda *_: Needs(0, 0), warn)
        self.reader = self._new_reader()

    def refresh(self) -> None:
        """Take up new samples. Between two audits a data set may grow, as in active learning."""
        source = self._open()
        if any(self.reader.runtime.ranks.gather(not _are_same(source.indices, self.source.indices))):
            self.source = source
            self.reader = self._new_reader()

    @property
    def scanned_layer(self) -> LayerSpec:
        plan = self.reader.plan
        return next(layer for layer in plan.layers if layer.name == (self._scanned or plan.features))

    def read(self, most_features: int, keeps_scanned: bool, advance: Callable[[int], object]) -> SplitRows:
        reader, scanned = self.reader, self.scanned_layer.name
        runtime, size, options = reader.runtime, reader.probe.size, reader.options
        kept = (scanned, options.sketch()) if keeps_scanned else None
        collector = RowCollector(own_samples(runtime, reader.probe), most_features, kept, options.seed, advance)
        plan = reader.plan
        names = [layer.name for layer in plan.layers]
        problems = reader.visit(names, collector)
        collector.agree_on_widths(runtime.ranks)
        assert reader.labels is not None
        for found in runtime.ranks.gather(collector.non_finite(names)):
            problems = {sample: f"NaN or infinity at {layer}" for sample, layer in found.items()} | problems
        is_usable = torch.ones(size, dtype=torch.bool, device="cpu")
        is_usable[list(problems)] = False
        if is_usable.sum() < 2:
            raise ProbeError(f"Fewer than two samples of {self.name!r} can be used: {next(iter(problems.values()))}.")
        is_kept = is_usable[collector.numbers]
        device = torch.device("cpu") if runtime.device.type == "mps" else runtime.device  # MPS has no float64.
        shard = Shard(
            (is_usable.cumsum(0) - 1)[collector.numbers[is_kept]], int(is_usable.sum()), runtime.ranks, device
        )

        def usable(rows: Tensor) -> Tensor:
            return rows[is_kept] if problems else rows

        return SplitRows(
            name=self.name,
            source=self.source,
            labels=reader.labels,
            problems=dict(sorted(problems.items())),
            usable=is_usable.nonzero()[:, 0],
            shard=shard,
            rows={name: usable(collector.rows.pop(name)) for name in names},
            scanned=scanned,
            scanned_rows=None if collector.scanned_rows is None else usable(collector.scanned_rows),
            own_accuracy=reader.score.predictions.get("balanced_accuracy", math.nan),
            hashes=shard.joined(usable(collector.joined_hashes())),
            takes_tokens=any(layer.is_input and layer.name not in plan.raw_inputs for layer in plan.layers),
        )
