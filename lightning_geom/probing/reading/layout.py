"""Rearranging a layer's tensor so that the samples come first."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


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
