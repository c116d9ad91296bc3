"""Finding out which positions of each padded sequence are real.

A tensor is taken for a padding mask by its name or by what the batch holds at the positions that it marks. Its
sign comes from its values where they tell, and the layers that it applies to come from the data flow.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from lightning_geom._errors import ProbeError
from lightning_geom.probing.layers.hooks import Place, Site, unpack
from lightning_geom.probing.layers.survey import Survey
from lightning_geom.probing.layers.tracing import TOKEN_IDS
from lightning_geom.probing.samples.batches import sample_axes

MaskFn = Callable[[Any], Any]

# In order of trust. Other masks come after these.
_NAMES = (
    "`mask_fn`",
    "attention_mask",
    "src_key_padding_mask",
    "key_padding_mask",
    "tgt_key_padding_mask",
    "padding_mask",
    "packed lengths",
    "padding_idx",
    "mask",
)
_STRIDED = (nn.Conv1d, nn.MaxPool1d, nn.AvgPool1d, nn.Conv2d, nn.MaxPool2d, nn.AvgPool2d)


@dataclass(frozen=True)
class Mask:
    """How to get a mask of shape (samples, positions), true at real ones, in any pass.

    It is read from the argument `key` of a call, from the batch's tensor number `key`, or else from `mask_fn`.
    """

    name: str
    site: Site | None
    key: str | int | None
    # Real positions differ from `value`, or equal it, or lie within the lengths, in the batch's tensor `value`.
    # Token ids that come with no sign of padding are all real.
    rule: Literal["differs", "equals", "lengths", "all"] = "differs"
    value: int = 0
    axis: int = 0  # Of the samples.
    of_views: bool = False  # It covers joined views, and the first is read.
    per_sample: int = 1  # Sequences, such as the choices of a question, that are folded into that axis.
    strides: tuple[tuple[int, int], ...] = ()  # Each convolution makes (n + offset) // stride + 1 of n positions.

    def read(self, source: Tensor | PackedSequence, count: int, fields: Sequence[Tensor]) -> Tensor:
        if isinstance(source, PackedSequence):
            source = unpack(source)[1]  # type: ignore[assignment]
        assert isinstance(source, Tensor)
        if self.rule == "lengths":
            real = torch.arange(fields[self.value].shape[1 - self.axis], device=source.device) < source[:, None]
        else:
            source = source.movedim(self.axis, 0).flatten(1)[: count * self.per_sample]
            real = source == self.value if self.rule == "equals" else source != self.value
            real |= self.rule == "all"
        if not self.strides:
            return real
        lengths, positions = real.sum(1, keepdim=True), real.shape[1]
        for offset, stride in self.strides:
            lengths, positions = (lengths + offset) // stride + 1, (positions + offset) // stride + 1
        return torch.arange(positions, device=real.device) < lengths


@dataclass(frozen=True)
class Padding:
    """A mask, its values in each trial, and the network's inputs whose positions it describes."""

    mask: Mask
    trials: list[Tensor]
    stream: frozenset[int] | None
    filler: int | None = None  # A token id that looks like padding, though nothing says that it is.


def read_mask_fn(mask_fn: MaskFn, batch: Any, count: int) -> Tensor:
    mask = mask_fn(batch)
    if not isinstance(mask, Tensor) or mask.ndim != 2 or len(mask) != count:
        found = tuple(mask.shape) if isinstance(mask, Tensor) else type(mask).__name__
        raise ProbeError(f"`mask_fn` must give a tensor of shape ({count}, positions), but it gave {found}.")
    if not bool(mask.any(1).all()):
        raise ProbeError("`mask_fn` must be true at real positions, but it leaves a sample with none. Is it inverted?")
    return mask.clone()


def _fills(field: Tensor, real: Tensor) -> bool:
    """Whether `field` holds one value at just the positions that are not `real`."""
    if field.shape[:2] != real.shape and field.ndim > 1:
        field = field.transpose(0, 1) if field.shape[1::-1] == real.shape else field.movedim(-1, 1)
    if field.shape[:2] != real.shape or field.layout != torch.strided:
        return False
    if bool(real.all()):
        return True
    cells = field.reshape(*real.shape, -1).nan_to_num()
    is_filler = (cells == cells[~real][0]).all(2)
    edges = (real[:, 1:] & ~real[:, :-1], real[:, :-1] & ~real[:, 1:])
    ends_differ = not (is_filler[:, 1:][edges[0]].any() or is_filler[:, :-1][edges[1]].any())
    return bool(is_filler[~real].all()) and ends_differ


def _is_one_run(real: Tensor) -> bool:
    """Whether each sample's padding lies at one end."""
    return bool(((real[:, 1:] != real[:, :-1]).sum(1) <= 1).all())


def _has_two_values(tensor: Tensor) -> bool:
    return not tensor.is_complex() and len(tensor[tensor != 0].unique()) <= 1


def _filler(trials: list[Tensor], lengths_vary: bool) -> int | None:
    """An id that fills one end of some sequences, and occurs nowhere else."""
    for value in torch.cat([ids[:, [0, -1]].flatten() for ids in trials]).unique().tolist():
        filled = [ids == value for ids in trials]
        counts = torch.cat([part.sum(1) for part in filled])
        if all(map(_is_one_run, filled)) and counts.max() > max(counts.min(), 1 if lengths_vary else 2):
            return int(value)
    return None


class _Finder:
    def __init__(self, survey: Survey) -> None:
        self._survey, self._traces = survey, survey.traces
        self._counts = [trace.count for trace in self._traces]

    def _padded_fields(self, trials: list[Tensor]) -> set[int]:
        """The batch's tensors, other than masks, that these masks describe exactly."""
        if all(bool(real.all()) for real in trials) or not all(map(_is_one_run, trials)):
            return set()
        return {
            number
            for number in range(len(self._traces[0].fields))
            if not all(_has_two_values(trace.fields[number]) for trace in self._traces)
            and all(_fills(trace.fields[number], real) for trace, real in zip(self._traces, trials, strict=True))
        }

    def padding(self, mask: Mask, sources: list[Tensor], stream: frozenset[int] | None) -> tuple[Padding, bool] | None:
        """The padding that `mask` describes, and whether the batch bears it out. None if it leaves a sample empty."""
        trials = [mask.read(source, t.count, t.fields) for source, t in zip(sources, self._traces, strict=True)]
        if not all(bool(real.any(1).all()) for real in trials):
            return None
        padded, trace = self._padded_fields(trials), self._survey.trace
        entries = [value for place in trace.entries if (value := trace.value(place)) and value.lineage.fields & padded]
        if trace.observed.sorts_samples and mask.site is not None and not padded and trace.count > 1:
            return None  # It may be in the model's own order.
        if entries and mask.name not in ("packed lengths", "padding_idx"):
            stream = frozenset().union(*(value.lineage.stream for value in entries))
        elif padded and stream is None:
            stream = frozenset()  # It pads something that the network never gets, such as a transcript.
        return Padding(mask, trials, stream), bool(padded)

    def _signed(self, mask: Mask, sources: list[Tensor], stream: frozenset[int] | None) -> Padding | None:
        signs = [mask, replace(mask, rule="equals")]
        signs = signs[::-1] if "padding" in mask.name else signs
        options = [found for signed in signs if (found := self.padding(signed, sources, stream))]
        if proven := [padding for padding, is_proven in options if is_proven]:
            return proven[0]
        is_unpadded = bool(options) and all(bool(real.all()) for real in options[0][0].trials)
        if not options or not (mask.name in _NAMES or ("mask" in mask.name and is_unpadded)):
            return None
        if mask.name in ("padding_mask", "mask"):  # These names come with either sign, and padding mostly trails.
            options.sort(key=lambda option: not all(bool(real[:, 0].all()) for real in option[0].trials))
        return options[0][0]

    def _unpadded(
        self, mask: Mask, embedded: Place, sources: list[Tensor], stream: frozenset[int] | None
    ) -> Padding | None:
        """None if the ids are no sequence: where the network joins their embeddings into one row, they are columns."""
        survey = self._survey
        if sources[0].ndim != 2 or embedded not in survey.places or not survey.is_data(embedded):
            return None
        count, shape = survey.trace.count, survey.value(embedded).shape
        joined = (count, math.prod(shape) // count)
        if any(value.shape == joined and not value.lineage.depth for value in map(survey.value, survey.places)):
            return None
        trials = [mask.read(source, t.count, t.fields) for source, t in zip(sources, self._traces, strict=True)]
        ids = [source.movedim(mask.axis, 0) for source in sources]
        return Padding(mask, trials, stream, _filler(ids, lengths_vary=ids[0].shape[1] != ids[-1].shape[1]))

    def from_sidecars(self) -> Iterator[Padding | None]:
        for (site, key), sidecar in self._survey.trace.sidecars.items():
            sources = [trace.sidecars[site, key].tensor for trace in self._traces if (site, key) in trace.sidecars]
            if len(sources) < len(self._traces) or sources[0].ndim < 2:
                continue
            axes = sample_axes([source.shape for source in sources], self._counts)
            multiples = {len(source) / count for source, count in zip(sources, self._counts, strict=True)}
            multiple = int(max(multiples))
            if not axes and multiples != {multiple}:
                continue
            name = min(sorted(sidecar.names), key=lambda name: (_trust(name), "mask" not in name))
            mask = Mask(name, site, key, axis=axes[0] if axes else 0, of_views=not axes)
            if site is not None and name == TOKEN_IDS:
                yield self._unpadded(replace(mask, rule="all"), Place(site, "output"), sources, sidecar.stream)
            elif site is not None and name in ("packed lengths", "padding_idx"):
                value = self._survey.modules[site.module].padding_idx if name == "padding_idx" else 0
                found = self.padding(replace(mask, value=value), sources, sidecar.stream)  # type: ignore[arg-type]
                yield found and found[0]
            elif all(map(_has_two_values, sources)):
                yield self._signed(mask, sources, sidecar.stream)
                if not axes:
                    yield self._signed(replace(mask, of_views=False, per_sample=multiple), sources, sidecar.stream)

    def from_fields(self) -> Iterator[Padding | None]:
        """Vectors of lengths, and token ids that the pass compares with their padding value."""
        columns = list(zip(*(trace.fields for trace in self._traces), strict=True))
        axes = [sample_axes([field.shape for field in column], self._counts) for column in columns]
        sequences = [(n, axes[n][0]) for n, column in enumerate(columns) if column[0].ndim > 1 and axes[n]]
        for number, column in enumerate(columns):
            if not axes[number] or column[0].is_floating_point() or column[0].is_complex():
                continue
            masks = []
            if column[0].ndim == 1:
                masks = [Mask("lengths", None, number, "lengths", other, axis) for other, axis in sequences]
            elif column[0].ndim == 2:
                values = sorted(self._survey.trace.observed.compared_with.get(number, ()))
                masks = [Mask(f"ids != {value}", None, number, "differs", value, axes[number][0]) for value in values]
            for mask in masks:
                found = self.padding(mask, list(column), None)
                yield found[0] if found and found[1] else None


def _trust(name: str) -> int:
    return _NAMES.index(name) if name in _NAMES else len(_NAMES)


def _shortened(padding: Padding, survey: Survey) -> Iterator[Padding]:
    """The same padding after each strided convolution or pooling along the sequence."""
    if not all(bool(real[:, 0].all()) and _is_one_run(real) for real in padding.trials):
        return
    for site in survey.trace.calls:
        module: Any = survey.modules[site.module]
        before, after = (survey.values(Place(site, side)) for side in ("input", "output"))
        if not isinstance(module, _STRIDED) or isinstance(module.padding, str):
            continue
        lengths = [real.shape[1] for real in padding.trials]
        spatial = range(-1, -3 if "2d" in type(module).__name__ else -2, -1)
        axis = next((axis for axis in spatial if [value.shape[axis] for value in before] == lengths), None)
        if axis is None:
            continue
        sizes = (module.kernel_size, module.stride, module.padding, getattr(module, "dilation", 1))
        kernel, stride, margin, dilation = (size if isinstance(size, int) else size[axis] for size in sizes)
        step = (2 * margin - dilation * (kernel - 1) - 1, stride)
        trials = [Mask("", None, None, strides=(step,)).read(real, len(real), ()) for real in padding.trials]
        shorter = [real.shape[1] for real in trials]
        # A causal convolution's output is longer, and is cut back to the length that it had.
        if shorter == [value.shape[axis] for value in after] and shorter < lengths:
            mask = replace(padding.mask, strides=(*padding.mask.strides, step))
            padding = replace(padding, mask=mask, trials=trials)
            yield padding


def find_paddings(survey: Survey, given: list[Tensor] | None) -> list[Padding]:
    """Every padding in the trials, the most trusted first. `given` is what `mask_fn` says of each trial."""
    finder = _Finder(survey)
    found = [padding for padding in (*finder.from_sidecars(), *finder.from_fields()) if padding is not None]
    if given is not None and (own := finder.padding(Mask("`mask_fn`", None, None), given, None)):
        found.append(replace(own[0], stream=own[0].stream or None))
    found.sort(key=lambda padding: _trust(padding.mask.name))
    found += [shorter for padding in found for shorter in _shortened(padding, survey)]
    return sorted(found, key=lambda padding: padding.mask.rule == "all")
