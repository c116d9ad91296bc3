"""Finding out which positions of each padded sequence are real.

A tensor is taken for a padding mask by its name, or by what the batch holds at the positions that it marks. Its
sign comes from its values where they tell, and the layers that it applies to come from the data flow.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_geom.probing.planning.trace import PACKED_LENGTHS, PADDING_INDEX, TOKEN_IDS, MaskCandidate
from lightning_geom.probing.planning.trials import Trials
from lightning_geom.probing.reading.hooks import CallId, Place
from lightning_geom.probing.reading.masks import Mask, after_strides
from lightning_geom.runtime.batches import sample_axes, tensors
from lightning_geom.runtime.state.tensors import is_whole

_MASK_FN = "`mask_fn`"
# In order of trust. Other masks come after these.
_KNOWN_NAMES = (
    _MASK_FN,
    "attention_mask",
    "src_key_padding_mask",
    "key_padding_mask",
    "tgt_key_padding_mask",
    "padding_mask",
    PACKED_LENGTHS,
    PADDING_INDEX,
    "mask",
)
_STRIDED = (nn.Conv1d, nn.MaxPool1d, nn.AvgPool1d, nn.Conv2d, nn.MaxPool2d, nn.AvgPool2d)


@dataclass(frozen=True)
class Padding:
    """A mask that was found.

    Attributes:
        values: The mask in each trial.
        entries: The network's entries whose positions it describes. None if nothing ties it to any.
        is_confirmed: Whether some field holds one value at just the positions that it marks as padding.
        unmarked_id: A token id that looks like padding, though nothing says that it is.
    """

    mask: Mask
    values: list[Tensor]
    entries: frozenset[int] | None
    is_confirmed: bool = False
    unmarked_id: int | None = None

    @property
    def lengths(self) -> list[int]:
        return [real.shape[1] for real in self.values]

    @property
    def is_all_real(self) -> bool:
        return all(bool(real.all()) for real in self.values)

    @property
    def begins_real(self) -> bool:
        return all(bool(real[:, 0].all()) for real in self.values)


def _is_filled_as(field: Tensor, real: Tensor) -> bool:
    """Return whether `field` holds one value at just the positions that are not `real`."""
    if field.layout != torch.strided:
        return False
    if field.shape[:2] != real.shape and field.ndim > 1:
        field = field.transpose(0, 1) if field.shape[1::-1] == real.shape else field.movedim(-1, 1)
    if field.shape[:2] != real.shape:
        return False
    if bool(real.all()):
        return True
    cells = field.reshape(*real.shape, -1).nan_to_num()
    filler = cells[~real][0]
    # A single position is always equal to itself, so it must look like padding: a class label could mark any.
    if int((~real).sum()) == 1 and not bool((is_whole(filler) & (filler == filler[0])).all()):
        return False
    is_filler = (cells == filler).all(2)
    first_real = real[:, 1:] & ~real[:, :-1]
    last_real = real[:, :-1] & ~real[:, 1:]
    goes_on_in_real = is_filler[:, 1:][first_real].any() or is_filler[:, :-1][last_real].any()
    return bool(is_filler[~real].all()) and not goes_on_in_real


def _is_at_one_end(marked: Tensor) -> bool:
    """Return whether the marked positions of each sample lie together at one end."""
    return bool(((marked[:, 1:] != marked[:, :-1]).sum(1) <= 1).all())


def _has_two_values(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_complex() and len(tensor[tensor != 0].unique()) <= 1


def _unmarked_id(ids_by_trial: list[Tensor]) -> int | None:
    """Return an id that fills one end of some sequences, and occurs nowhere else."""
    lengths_vary = ids_by_trial[0].shape[1] != ids_by_trial[-1].shape[1]
    for value in torch.cat([ids[:, [0, -1]].flatten() for ids in ids_by_trial]).unique().tolist():
        filled = [ids == value for ids in ids_by_trial]
        counts = torch.cat([part.sum(1) for part in filled])
        if all(map(_is_at_one_end, filled)) and counts.max() > max(counts.min(), 1 if lengths_vary else 2):
            return int(value)
    return None


def occurs_among_tokens(batch: Any, token: int) -> bool:
    """Return whether an id lies between other ids in some sequence of `batch`, as padding never does."""
    marked = [ids == token for ids in tensors(batch) if ids.ndim == 2 and not ids.is_floating_point()]
    return any(not _is_at_one_end(each) and not _is_at_one_end(each.T) for each in marked if not each.is_nested)


def _trust(name: str) -> int:
    return _KNOWN_NAMES.index(name) if name in _KNOWN_NAMES else len(_KNOWN_NAMES)


class _Finder:
    def __init__(self, trials: Trials) -> None:
        self._trials = trials
        self._traces = trials.traces
        self._counts = [trace.count for trace in trials.traces]
        # Each field in all trials. A batch that is a list of samples has no such fields.
        are_alike = len({len(trace.fields) for trace in self._traces}) == 1
        self._fields = list(zip(*(trace.tensors for trace in self._traces), strict=True)) if are_alike else []

    def _read(self, mask: Mask, sources: list[Tensor]) -> list[Tensor]:
        pairs = zip(sources, self._traces, strict=True)
        return [mask.read(source, trace.count, trace.tensors) for source, trace in pairs]

    def _padded_fields(self, values: list[Tensor]) -> set[int]:
        """Return the numbers of the fields, other than masks, whose padding these masks describe exactly."""
        if all(bool(real.all()) for real in values) or not all(map(_is_at_one_end, values)):
            return set()
        return {
            number
            for number, field in enumerate(self._fields)
            if not all(map(_has_two_values, field)) and all(map(_is_filled_as, field, values))
        }

    def padding(self, mask: Mask, sources: list[Tensor], entries: frozenset[int] | None) -> Padding | None:
        """Return the padding that `mask` describes, or None if it cannot be a padding mask."""
        values = self._read(mask, sources)
        if not all(bool(real.any(1).all()) for real in values):
            return None
        padded = self._padded_fields(values)
        trace = self._trials.trace
        if trace.observed.sorts_samples and mask.call is not None and not padded and trace.count > 1:
            return None  # It may be in the model's own order.
        entered = [value for place in trace.entries if (value := trace.value(place)) and value.lineage.fields & padded]
        if entered and mask.name not in (PACKED_LENGTHS, PADDING_INDEX):
            entries = frozenset().union(*(value.lineage.aligned_entries for value in entered))
        elif padded and entries is None:
            entries = frozenset()  # It pads something that the network never gets, such as a transcript.
        return Padding(mask, values, entries, is_confirmed=bool(padded))

    def _with_either_sign(self, mask: Mask, sources: list[Tensor], entries: frozenset[int] | None) -> Padding | None:
        """Return the padding of a mask that is true either at real positions or at padded ones."""
        signs = [mask, replace(mask, rule="equals")]
        if "padding" in mask.name:
            signs.reverse()
        options = [found for signed in signs if (found := self.padding(signed, sources, entries))]
        if confirmed := [option for option in options if option.is_confirmed]:
            return confirmed[0]
        if not options or not (mask.name in _KNOWN_NAMES or ("mask" in mask.name and options[0].is_all_real)):
            return None
        if mask.name in ("padding_mask", "mask"):  # These names come with either sign, and padding mostly trails.
            options.sort(key=lambda option: not option.begins_real)
        return options[0]

    def _of_plain_ids(
        self, mask: Mask, embedded: Place, sources: list[Tensor], entries: frozenset[int] | None
    ) -> Padding | None:
        """Return a mask with only real positions for token ids, or None if they are the columns of a table."""
        trials = self._trials
        if sources[0].ndim != 2 or embedded not in trials.places or not trials.is_data(embedded):
            return None
        count = trials.trace.count
        one_row = (count, math.prod(trials.value(embedded).shape) // count)
        if any(value.shape == one_row and not value.lineage.depth for value in map(trials.value, trials.places)):
            return None
        unmarked = _unmarked_id([source.movedim(mask.axis, 0) for source in sources])
        return Padding(mask, self._read(mask, sources), entries, unmarked_id=unmarked)

    def _of_candidate(
        self, call: CallId | None, key: str | int, candidate: MaskCandidate, sources: list[Tensor]
    ) -> Iterator[Padding | None]:
        axes = sample_axes([source.shape for source in sources], self._counts)
        multiples = {len(source) / count for source, count in zip(sources, self._counts, strict=True)}
        multiple = int(max(multiples))
        if not axes and multiples != {multiple}:
            return
        name = min(sorted(candidate.names), key=lambda name: (_trust(name), "mask" not in name))
        mask = Mask(name, call, key, axis=axes[0] if axes else 0, of_views=not axes)
        entries = candidate.aligned_entries
        if call is not None and name == TOKEN_IDS:
            yield self._of_plain_ids(replace(mask, rule="all"), Place(call, "output"), sources, entries)
        elif call is not None and name == PADDING_INDEX:
            module: Any = self._trials.modules[call.module]
            yield self.padding(replace(mask, value=module.padding_idx), sources, entries)
        elif call is not None and name == PACKED_LENGTHS:
            yield self.padding(mask, sources, entries)
        elif all(map(_has_two_values, sources)):
            yield self._with_either_sign(mask, sources, entries)
            if not axes:
                yield self._with_either_sign(replace(mask, of_views=False, per_sample=multiple), sources, entries)

    def from_candidates(self) -> Iterator[Padding | None]:
        """Yield what the masks, packed sequences and token ids that the trace saw say of padding."""
        for key, candidate in self._trials.trace.mask_candidates.items():
            sources = [trace.mask_candidates[key].tensor for trace in self._traces if key in trace.mask_candidates]
            if len(sources) == len(self._traces) and sources[0].ndim >= 2:
                yield from self._of_candidate(*key, candidate, sources)

    def from_fields(self) -> Iterator[Padding | None]:
        """Yield the paddings from vectors of lengths, and from token ids that the pass compares with one value."""
        axes = [sample_axes([tensor.shape for tensor in field], self._counts) for field in self._fields]
        sequences = [(n, axes[n][0]) for n, field in enumerate(self._fields) if field[0].ndim > 1 and axes[n]]
        for number, field in enumerate(self._fields):
            if not axes[number] or field[0].is_floating_point() or field[0].is_complex():
                continue
            masks = []
            if field[0].ndim == 1 and number not in self._trials.trace.observed.class_targets:
                masks = [Mask("lengths", None, number, "lengths", other, axis) for other, axis in sequences]
            elif field[0].ndim == 2:
                values = sorted(self._trials.trace.observed.compared_with.get(number, ()))
                masks = [Mask(f"ids != {value}", None, number, "differs", value, axes[number][0]) for value in values]
            for mask in masks:
                if (found := self.padding(mask, list(field), None)) is not None and found.is_confirmed:
                    yield found


def _stride_of(module: Any, axis: int) -> tuple[int, int]:
    """Return the `(offset, stride)` of a convolution or pooling along a negative `axis`."""
    sizes = (module.kernel_size, module.stride, module.padding, getattr(module, "dilation", 1))
    kernel, stride, margin, dilation = (size if isinstance(size, int) else size[axis] for size in sizes)
    return 2 * margin - dilation * (kernel - 1) - 1, stride


def _shortened(padding: Padding, trials: Trials) -> Iterator[Padding]:
    """Yield the same padding after each strided convolution or pooling along the sequence."""
    if not padding.begins_real or not all(map(_is_at_one_end, padding.values)):
        return
    for call_id in trials.trace.calls:
        module: Any = trials.modules[call_id.module]
        if not isinstance(module, _STRIDED) or isinstance(module.padding, str):
            continue
        before = trials.values(Place(call_id, "input"))
        after = trials.values(Place(call_id, "output"))
        spatial_axes = (-1, -2) if "2d" in type(module).__name__ else (-1,)
        axis = next((axis for axis in spatial_axes if [v.shape[axis] for v in before] == padding.lengths), None)
        if axis is None:
            continue
        stride = _stride_of(module, axis)
        shorter = replace(
            padding,
            mask=replace(padding.mask, strides=(*padding.mask.strides, stride)),
            values=[after_strides(real, [stride]) for real in padding.values],
        )
        # A causal convolution's output is longer, and is cut back to the length that it had.
        if shorter.lengths == [value.shape[axis] for value in after] and shorter.lengths < padding.lengths:
            padding = shorter
            yield padding


def find_paddings(trials: Trials, given_masks: list[Tensor] | None) -> list[Padding]:
    """Return every padding in the trials, the most trusted first. `given_masks` are those of `mask_fn`."""
    finder = _Finder(trials)
    found = [padding for padding in (*finder.from_candidates(), *finder.from_fields()) if padding is not None]
    if given_masks is not None and (given := finder.padding(Mask(_MASK_FN, None, None), given_masks, None)):
        found.append(replace(given, entries=given.entries or None))
    found.sort(key=lambda padding: _trust(padding.mask.name))
    found += [shorter for padding in found for shorter in _shortened(padding, trials)]
    return sorted(found, key=lambda padding: not padding.mask.marks_padding)
