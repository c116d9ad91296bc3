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


@dataclass(frozen=True)
class Tap:
    name: str
    place: Place
    index: int  # Among the activations of an output.
    layout: Layout
    mask: Mask | None
    # Both axes are counted once the samples come first.
    token_axis: int | None
    feature_axis: int | None
    pooling: Pooling
    width: int
    dtype: torch.dtype
    input: str | None = None  # The tap that it is compared with by default.
    relus: int = 0  # How many ReLU modules lie between that and this.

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

    def _shapes(self, place: Place, layout: Layout) -> list[tuple[int, ...]]:
        pairs = zip(self._survey.values(place), self._survey.traces, strict=True)
        return [layout.shape(value.shape, trace.count) for value, trace in pairs]

    def _feature_axis(self, place: Place, shape: tuple[int, ...]) -> int | None:
        """The axis that is as long as the last weights' output. None before any weights."""
        lineage = self._survey.value(place).lineage
        matching = [axis for axis in range(1, len(shape)) if shape[axis] == lineage.width]
        if not matching:
            return None
        return matching[0] if lineage.channels_first else matching[-1]

    def _applies(self, padding: Padding, place: Place, source: Place) -> bool:
        survey = self._survey
        if padding.stream is None:  # Nothing ties it to an input, so it is for those that have its length.
            return padding.mask.strides != () or padding.trials[-1].shape[1] in survey.value(source).shape
        return bool(padding.stream & (survey.value(place).lineage.stream or survey.value(source).lineage.stream))

    def _padding_of_parts(self, place: Place, source: Place, layout: Layout) -> tuple[Padding, int] | None:
        """For a sample of several sequences, each with its own padding."""
        shapes = [_joined(shape) for shape in self._shapes(place, layout)]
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
        shapes = self._shapes(place, layout)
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
        value, shape = self._survey.value(place), self._shapes(place, rows.layout)[-1]
        padding, token_axis = self.padding(place, source) or (None, 1 if self.is_sequence(place, source) else None)
        parts = padding.mask.per_sample if padding else 1
        if parts > 1:  # Each is pooled by itself.
            shape = _joined(shape)
        feature_axis = self._feature_axis(place, shape)
        example, mask = torch.zeros(2, *shape[1:], dtype=value.dtype, device=self._device), None
        if token_axis is not None:
            example = example.movedim(token_axis, 1)
            mask = torch.ones(example.shape[:2], dtype=torch.bool, device=self._device)
            feature_axis = 2 if len(shape) > 2 else None
        width = parts * pool(example, mask, pooling, feature_axis).shape[1]
        if token_axis is not None and feature_axis is None and not callable(pooling):
            width = max(width, self._longest * width // shape[1])
        dtype = torch.float64 if value.dtype in (torch.float64, torch.complex128) else torch.float32
        mask_source = padding.mask if padding else None
        return Tap(name, place, value.index, rows.layout, mask_source, token_axis, feature_axis, pooling, width, dtype)
