"""Where a layer is read, and how its tensor is rearranged so that the samples come first."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lightning_geom.probing.reading.hooks import Place
from lightning_geom.probing.reading.masks import Mask
from lightning_geom.probing.reading.pooling import Pooling
from lightning_geom.probing.reading.sketch import Sketch


@dataclass(frozen=True)
class Layout:
    """How the samples of a batch fill one `axis` of a tensor.

    Kinds:
        axis: Each sample has one position.
        folded: Each sample has several neighbouring positions, such as the frames of a video.
        interleaved: The first frames of all samples come first, then the second frames, and so on.
        view: Several augmented views were concatenated, and block `number` is read.
        nodes: The batch's tensor `number` gives the sample of each position, as in a batch of graphs.
    """

    kind: Literal["axis", "folded", "interleaved", "view", "nodes"]
    axis: int = 0
    number: int = 0

    @property
    def has_frames(self) -> bool:
        return self.kind in ("folded", "interleaved")

    def shape(self, shape: Sequence[int], count: int) -> tuple[int, ...]:
        """Return the shape that `arrange` gives for `count` samples. For nodes, 1 stands for their varying number."""
        rest = [size for axis, size in enumerate(shape) if axis != self.axis]
        if self.has_frames:
            return (count, shape[self.axis] // count, *rest)
        return (count, 1, *rest) if self.kind == "nodes" else (count, *rest)

    def fits(self, shape: Sequence[int], count: int) -> bool:
        """Return whether a tensor of this shape can hold `count` samples."""
        if len(shape) <= self.axis:
            return False
        size = shape[self.axis]
        return size == count if self.kind == "axis" else self.kind == "nodes" or size >= count

    def arrange(self, tensor: Tensor, count: int, fields: Sequence[Tensor]) -> tuple[Tensor, Tensor | None]:
        """Return `tensor` with the samples first. Nodes are padded, and come with their mask."""
        if self.axis:
            tensor = tensor.movedim(self.axis, 0)
        if self.kind == "folded":
            return tensor.unflatten(0, (count, -1)), None
        if self.kind == "interleaved":
            return tensor.unflatten(0, (-1, count)).transpose(0, 1), None
        if self.kind == "view":
            return tensor[self.number * count : (self.number + 1) * count], None
        if self.kind == "nodes":
            sizes = fields[self.number].bincount(minlength=count).to(tensor.device)
            padded = pad_sequence(list(tensor.split(sizes.tolist())), batch_first=True)
            return padded, torch.arange(padded.shape[1], device=tensor.device) < sizes[:, None]
        return tensor, None


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """Where to read one layer or one input of the network, and how to turn its tensor into rows.

    Attributes:
        index: The tensor's number among the activations of the module's output.
        token_axis: The axis of padded positions once the samples come first, if the layer is a sequence.
        feature_axis: The axis that is as long as the last weights' output, once any padded positions come second.
        unit_axis: The axis of units or channels, counted likewise. None if there is one unit, as in raw audio.
        pooled_as: How its positions become one row: "mean", "first_token", "last_token", or "" if they do not.
        width: The length of a row, before any sketch.
        is_vector: Whether a sample's row is its tensor as it is, with one entry for each unit.
        input: The name of the input that it is computed from. None if it is an input itself.
        relus: How many ReLU modules lie between that input and this layer.
        is_inner: Whether it lies inside a block whose output is measured too.
    """

    name: str
    place: Place
    index: int
    layout: Layout
    mask: Mask | None
    token_axis: int | None
    feature_axis: int | None
    unit_axis: int | None
    pooling: Pooling
    pooled_as: str
    width: int
    dtype: torch.dtype
    is_vector: bool
    input: str | None = None
    relus: int = 0
    is_inner: bool = False

    @property
    def is_input(self) -> bool:
        return self.input is None

    @property
    def is_signal(self) -> bool:
        """Whether it has one value at each padded position, as raw audio has. Shorter rows are filled with zeros."""
        return self.token_axis is not None and self.feature_axis is None

    @property
    def sequences_per_sample(self) -> int:
        return 1 if self.mask is None else self.mask.per_sample

    def stored_width(self, sketch: Sketch | None) -> int:
        return self.width if sketch is None else min(self.width, sketch.width)
