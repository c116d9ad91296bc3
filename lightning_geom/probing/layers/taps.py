"""A tap says how to get one layer's rows in any pass."""

import math
from dataclasses import dataclass

import torch

from lightning_geom._errors import ProbeError
from lightning_geom.probing.layers.hooks import Place
from lightning_geom.probing.layers.layout import Layout
from lightning_geom.probing.layers.masks import Mask, Padding
from lightning_geom.probing.layers.pooling import Pooling, pool
from lightning_geom.probing.layers.survey import Survey

_COLOURS = 4  # The most channels of an image that comes with its channels last.


@dataclass(frozen=True)
class Tap:
    name: str
    place: Place
    index: int  # Among the activations of an output.
    layout: Layout
    mask: Mask | None
    # The axes are counted once the samples come first, and the last two once any padded positions come second.
    token_axis: int | None
    feature_axis: int | None
    unit_axis: int | None  # None if all entries are one unit's, as in raw audio.
    pooling: Pooling
    width: int
    dtype: torch.dtype
    is_vector: bool  # A sample's row is its tensor as it is, with one entry for each unit.
    input: str | None = None  # The tap that it is compared with by default.
    relus: int = 0  # How many ReLU modules lie between that and this.
    is_inner: bool = False  # It lies inside a block whose output is measured too.

    @property
    def is_signal(self) -> bool:
        """Whether it has one value at each padded position, as raw audio has. Shorter rows are filled with zeros."""
        return self.token_axis is not None and self.feature_axis is None


def _joined(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (math.prod(shape[:2]), *shape[2:])


class TapMaker:
    def __init__(self, survey: Survey, paddings: list[Padding], device: torch.device, longest: int) -> None:
        """`longest` is the most positions that an input of the probe has."""
        self._survey, self._paddings, self._device, self._longest = survey, paddings, device, longest

    def _feature_axis(self, place: Place, shape: tuple[int, ...]) -> int | None:
        """The axis that is as long as the last weights' output. None before any weights."""
        lineage = self._survey.value(place).lineage
        matching = [axis for axis in range(1, len(shape)) if shape[axis] == lineage.width]
        if not matching:
            return None
        return matching[0] if lineage.channels_first else matching[-1]

    def _is_channels_first(self, place: Place, shape: tuple[int, ...]) -> bool:
        """As the last weights left it. Before any weights, as the first ones take it."""
        survey = self._survey
        if survey.value(place).lineage.depth:
            return survey.value(place).lineage.channels_first
        if len(shape) > 3:
            return shape[1] <= shape[-1] or shape[-1] > _COLOURS
        later = (survey.value(other).lineage for other in survey.places[survey.places.index(place) :])
        return next((lineage.channels_first for lineage in later if lineage.depth), False)

    def _unit_axis(self, place: Place, layout: Layout, shape: tuple[int, ...], token_axis: int | None) -> int | None:
        """Channels lie first or last. The width of the last weights tells which, unless both or neither have it."""
        first = 2 if layout.kind in ("folded", "interleaved") and len(shape) > 2 and token_axis is None else 1
        axes = [axis for axis in range(first, len(shape)) if axis != token_axis]
        if not axes:
            return None
        ends = [axes[0], axes[-1]] if self._is_channels_first(place, shape) else [axes[-1], axes[0]]
        axis = next((axis for axis in ends if shape[axis] == self._survey.value(place).lineage.width), ends[0])
        return axis + 1 if token_axis is not None and axis < token_axis else axis

    def _applies(self, padding: Padding, place: Place, source: Place) -> bool:
        survey = self._survey
        if padding.stream is None:  # Nothing ties it to an input, so it is for those that have its length.
            return padding.mask.strides != () or padding.trials[-1].shape[1] in survey.value(source).shape
        return bool(padding.stream & (survey.value(place).lineage.stream or survey.value(source).lineage.stream))

    def _padding_of_parts(self, place: Place, source: Place, layout: Layout) -> tuple[Padding, int] | None:
        """For a sample of several sequences, each with its own padding."""
        shapes = [_joined(shape) for shape in self._survey.shapes(place, layout)]
        for padding in self._paddings:
            fits = len(shapes[0]) > 2 and [shape[:2] for shape in shapes] == [real.shape for real in padding.trials]
            if fits and padding.mask.per_sample > 1 and self._applies(padding, place, source):
                return padding, 1
        return None

    def padding(self, place: Place, source: Place) -> tuple[Padding, int] | None:
        """The padding of a layer whose input is at `source`, and the axis of its positions."""
        layout = self._survey.rows(place).layout
        if layout is None or layout.kind == "nodes" or self._survey.value(place).packed:
            return None
        if found := self._padding_of_parts(place, source, layout):
            return found
        shapes = self._survey.shapes(place, layout)
        is_signal = len(shapes[0]) == 2 and place == source and not self._survey.value(place).lineage.depth
        axes = [1] if is_signal else range(1, len(shapes[0])) if len(shapes[0]) > 2 else []
        axes = [axis for axis in axes if axis != self._feature_axis(place, shapes[-1])]
        for padding in self._paddings:
            is_for_layout = padding.mask.per_sample == 1 and (layout.kind == "view" or not padding.mask.of_views)
            if not is_for_layout or not self._applies(padding, place, source):
                continue
            lengths = [real.shape[1] for real in padding.trials]
            for axis in axes:
                if [shape[axis] for shape in shapes] == lengths:
                    return padding, axis
            # Packing drops the padding that all sequences share, so its lengths may fall short.
            if padding.mask.name == "packed lengths" and len(shapes[0]) == 3 and 1 in axes:
                return padding, 1
        return None

    def is_sequence(self, place: Place, source: Place) -> bool:
        layout = self._survey.rows(place).layout
        has_own_mask = self._survey.value(place).packed or (layout is not None and layout.kind == "nodes")
        return has_own_mask or self.padding(place, source) is not None

    def tap(self, name: str, place: Place, source: Place, pooling: Pooling) -> Tap:
        rows = self._survey.rows(place)
        if rows.layout is None:
            raise ProbeError(
                f"Layer {name} cannot be measured: {rows.problem}. Choose other `layers`, or pass a `forward_fn` "
                "that runs the network on the samples in their order."
            )
        value, shape = self._survey.value(place), self._survey.shapes(place, rows.layout)[-1]
        padding, token_axis = self.padding(place, source) or (None, 1 if self.is_sequence(place, source) else None)
        parts = padding.mask.per_sample if padding else 1
        if parts > 1:  # Each is pooled by itself.
            shape = _joined(shape)
        feature_axis, unit_axis = (
            self._feature_axis(place, shape),
            self._unit_axis(place, rows.layout, shape, token_axis),
        )
        example, mask = torch.zeros(2, *shape[1:], dtype=value.dtype, device=self._device), None
        if token_axis is not None:
            example = example.movedim(token_axis, 1)
            mask = torch.ones(example.shape[:2], dtype=torch.bool, device=self._device)
            feature_axis = 2 if len(shape) > 2 else None
        width = parts * pool(example, mask, pooling, feature_axis).shape[1]
        if token_axis is not None and feature_axis is None and not callable(pooling):
            width = max(width, self._longest * width // shape[1])
        dtype = torch.float64 if value.dtype in (torch.float64, torch.complex128) else torch.float32
        is_vector = len(shape) == 2 and token_axis is None and not callable(pooling) and not value.dtype.is_complex
        mask_source = padding.mask if padding else None
        return Tap(
            name,
            place,
            value.index,
            rows.layout,
            mask_source,
            token_axis,
            feature_axis,
            unit_axis,
            pooling,
            width,
            dtype,
            is_vector,
        )
