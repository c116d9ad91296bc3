"""Building the `LayerSpec` of a layer: which padding applies to it, which axis is which, and how wide its rows are."""

import math
from typing import NamedTuple

import torch

from lightning_geom._errors import NeedsSingleSamples, ProbeError
from lightning_geom.probing.planning.padding import Padding
from lightning_geom.probing.planning.trace import PACKED_LENGTHS
from lightning_geom.probing.planning.trials import Trials
from lightning_geom.probing.reading.hooks import Place
from lightning_geom.probing.reading.layer_spec import LayerSpec, Layout
from lightning_geom.probing.reading.pooling import Pooling, pool, pooled_as

_MOST_COLOURS = 4  # Of an image that comes with its channels last.

Shape = tuple[int, ...]


class _Padded(NamedTuple):
    padding: Padding
    axis: int  # Of the positions, once the samples come first.


def _merge_first_axes(shape: Shape) -> Shape:
    return (math.prod(shape[:2]), *shape[2:])


def readable_layout(trials: Trials, place: Place, name: str) -> Layout:
    """Return the layout at `place`, or raise an error that says why the layer `name` has none."""
    rows = trials.rows(place)
    if rows.layout is None:
        kind = NeedsSingleSamples if rows.is_reordered else ProbeError
        raise kind(
            f"Layer {name} cannot be measured: {rows.problem}. Choose other `layers`, or pass a `forward_fn` "
            "that runs the network on the samples in their order."
        )
    return rows.layout


class SpecBuilder:
    """In its methods, `source` is the place of the input that the layer at `place` is computed from.

    Args:
        device: Where a user's `pooling` function expects its tensors.
        longest: The most positions that an input of the probe has.
    """

    def __init__(self, trials: Trials, paddings: list[Padding], device: torch.device, longest: int) -> None:
        self._trials = trials
        self._paddings = paddings
        self._device = device
        self._longest = longest

    def _feature_axis(self, place: Place, shape: Shape) -> int | None:
        """Return the axis that is as long as the last weights' output, or None before any weights."""
        lineage = self._trials.value(place).lineage
        matching = [axis for axis in range(1, len(shape)) if shape[axis] == lineage.width]
        if not matching:
            return None
        return matching[0] if lineage.channels_first else matching[-1]

    def _is_channels_first(self, place: Place, shape: Shape) -> bool:
        """Return how the last weights left the channels, or before any weights how the first ones take them."""
        trials = self._trials
        if trials.value(place).lineage.depth:
            return trials.value(place).lineage.channels_first
        if len(shape) > 3:
            return shape[1] <= shape[-1] or shape[-1] > _MOST_COLOURS
        later = (trials.value(other).lineage for other in trials.places[trials.places.index(place) :])
        return next((lineage.channels_first for lineage in later if lineage.depth), False)

    def _unit_axis(self, place: Place, layout: Layout, shape: Shape, token_axis: int | None) -> int | None:
        """Return the first or the last axis. The last weights' width tells which, unless both or neither have it."""
        first = 2 if layout.has_frames and len(shape) > 2 and token_axis is None else 1
        axes = [axis for axis in range(first, len(shape)) if axis != token_axis]
        if not axes:
            return None
        ends = [axes[0], axes[-1]] if self._is_channels_first(place, shape) else [axes[-1], axes[0]]
        axis = next((axis for axis in ends if shape[axis] == self._trials.value(place).lineage.width), ends[0])
        return axis + 1 if token_axis is not None and axis < token_axis else axis

    def _applies(self, padding: Padding, place: Place, source: Place) -> bool:
        at_input = self._trials.value(source)
        if padding.entries is None:  # Nothing ties it to an input, so it is for those that have its length.
            return padding.mask.strides != () or padding.lengths[-1] in at_input.shape
        aligned = self._trials.value(place).lineage.aligned_entries or at_input.lineage.aligned_entries
        return bool(padding.entries & aligned)

    def _padding_of_parts(self, place: Place, source: Place, layout: Layout) -> _Padded | None:
        """Return the padding of a sample that has several sequences, each with padding of its own."""
        shapes = [_merge_first_axes(shape) for shape in self._trials.shapes(place, layout)]
        for padding in self._paddings:
            fits = len(shapes[0]) > 2 and [shape[:2] for shape in shapes] == [real.shape for real in padding.values]
            if fits and padding.mask.per_sample > 1 and self._applies(padding, place, source):
                return _Padded(padding, 1)
        return None

    def _possible_token_axes(self, place: Place, source: Place, shape: Shape) -> list[int]:
        is_raw_input = place == source and not self._trials.value(place).lineage.depth
        if len(shape) == 2 and not is_raw_input:  # A raw signal has positions and no features.
            return []
        return [axis for axis in range(1, len(shape)) if axis != self._feature_axis(place, shape)]

    def _padding(self, place: Place, source: Place) -> _Padded | None:
        layout = self._trials.rows(place).layout
        if layout is None or self._has_own_mask(place):
            return None
        if found := self._padding_of_parts(place, source, layout):
            return found
        shapes = self._trials.shapes(place, layout)
        axes = self._possible_token_axes(place, source, shapes[-1])
        for padding in self._paddings:
            suits_layout = padding.mask.per_sample == 1 and (layout.kind == "view" or not padding.mask.of_views)
            if not suits_layout or not self._applies(padding, place, source):
                continue
            for axis in axes:
                if [shape[axis] for shape in shapes] == padding.lengths:
                    return _Padded(padding, axis)
            # Packing drops the padding that all sequences have, so its lengths may fall short.
            if padding.mask.name == PACKED_LENGTHS and len(shapes[0]) == 3 and 1 in axes:
                return _Padded(padding, 1)
        return None

    def _has_own_mask(self, place: Place) -> bool:
        layout = self._trials.rows(place).layout
        return self._trials.value(place).is_packed or (layout is not None and layout.kind == "nodes")

    def is_sequence(self, place: Place, source: Place) -> bool:
        return self._has_own_mask(place) or self._padding(place, source) is not None

    def _row_width(
        self, shape: Shape, dtype: torch.dtype, token_axis: int | None, feature_axis: int | None, pooling: Pooling
    ) -> int:
        """Return the width that pooling gives a tensor of this shape, by pooling zeros."""
        example = torch.zeros(2, *shape[1:], dtype=dtype, device=self._device)
        mask = None
        if token_axis is not None:
            example = example.movedim(token_axis, 1)
            mask = torch.ones(example.shape[:2], dtype=torch.bool, device=self._device)
        return pool(example, mask, pooling, feature_axis).shape[1]

    def build(self, name: str, place: Place, source: Place, pooling: Pooling) -> LayerSpec:
        layout = readable_layout(self._trials, place, name)
        value = self._trials.value(place)
        shape = self._trials.shapes(place, layout)[-1]
        mask = None
        token_axis = 1 if self._has_own_mask(place) else None
        if (padded := self._padding(place, source)) is not None:
            mask = padded.padding.mask
            token_axis = padded.axis
        sequences = 1 if mask is None else mask.per_sample
        if sequences > 1:  # Each is pooled by itself.
            shape = _merge_first_axes(shape)
        feature_axis = self._feature_axis(place, shape)
        if token_axis is not None:
            feature_axis = 2 if len(shape) > 2 else None
        width = sequences * self._row_width(shape, value.dtype, token_axis, feature_axis, pooling)
        is_signal = token_axis is not None and feature_axis is None
        if is_signal and not callable(pooling):
            width = max(width, self._longest * width // shape[1])
        return LayerSpec(
            name=name,
            place=place,
            index=value.index,
            layout=layout,
            mask=mask,
            token_axis=token_axis,
            feature_axis=feature_axis,
            unit_axis=self._unit_axis(place, layout, shape, token_axis),
            pooling=pooling,
            pooled_as=pooled_as(len(shape), token_axis is not None, pooling),
            width=width,
            dtype=torch.float64 if value.dtype in (torch.float64, torch.complex128) else torch.float32,
            is_vector=len(shape) == 2 and token_axis is None and not callable(pooling) and not value.dtype.is_complex,
        )
