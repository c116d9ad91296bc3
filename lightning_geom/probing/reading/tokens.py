"""Reading single tokens in place of whole samples: where they lie, their labels, and drawing them once."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_geom._errors import ProbeError
from lightning_geom.functional._arithmetic import seeded
from lightning_geom.probing.reading.layer_spec import LayerSpec
from lightning_geom.probing.samples.labels import LabelFn
from lightning_geom.runtime.batches import tensors

Shape = tuple[int, ...]

# Each sample offers this many times its equal part of the tokens, since other samples may have no usable token.
_SPARE = 64


@dataclass(frozen=True)
class Grid:
    """Where the tokens lie in a layer: the positions of a sequence, the pixels of a map, frames or nodes.

    Attributes:
        axes: The axes of positions. All others hold features.
        patches: The shape of a map, if one axis holds its patches row by row.
        special_tokens: How many class or register tokens come before those patches.
    """

    axes: tuple[int, ...]
    patches: Shape = ()
    special_tokens: int = 0

    @property
    def rank(self) -> int:
        return len(self.patches or self.axes)

    def sizes(self, shape: Shape) -> Shape:
        return self.patches or tuple(shape[axis] for axis in self.axes)

    def features(self, shape: Shape) -> int:
        return math.prod(size for axis, size in enumerate(shape) if axis and axis not in self.axes)

    def arrange(self, tensor: Tensor) -> Tensor:
        """Return a view with the samples first, then the positions, and then the features."""
        tensor = tensor.movedim(self.axes, tuple(range(1, 1 + len(self.axes))))
        if not self.patches:
            return tensor
        if tensor.shape[1] != self.special_tokens + math.prod(self.patches):
            raise ProbeError('The number of patches varies. For `points="tokens"`, pass images of one size.')
        return tensor[:, self.special_tokens :].unflatten(1, self.patches)


def labels_by_position(value: Any, count: int, layer: LayerSpec, rank: int, fields: Sequence[Tensor]) -> Tensor | None:
    """Return `value` with the samples first and then `rank` axes of positions, or None if it has no such shape."""
    if not isinstance(value, Tensor) or value.ndim == 0 or value.is_complex():
        return None
    if layer.layout.kind == "nodes":
        is_per_node = value.numel() == len(value) == len(fields[layer.layout.number])
        return layer.layout.arrange(value.flatten(), count, fields)[0] if is_per_node else None
    if value.ndim == 2 and value.shape[1] == count and layer.layout.axis == 1:
        value = value.T
    if value.ndim == rank + 2:
        if 1 in (value.shape[1], value.shape[-1]):
            value = value[:, 0] if value.shape[1] == 1 else value[..., 0]
        elif bool(((value == 0) | (value == 1)).all() and (value.sum(1) == 1).all()):  # One-hot.
            value = value.byte().argmax(1)
    return value if value.ndim == rank + 1 and len(value) == count else None


@dataclass(frozen=True)
class TokenLabels:
    """Where a batch has a label or a target for each token.

    Attributes:
        origin: What messages call them.
        number: The batch's tensor that holds them. With None, `label_fn` gives them.
        layer: A layer whose positions they fit.
        rank: Their number of axes of positions.
        ignored: The values that mark a token as unlabelled.
    """

    origin: str
    number: int | None
    layer: LayerSpec
    rank: int
    ignored: tuple[int, ...]

    def read(self, batch: Any, count: int, label_fn: LabelFn | None) -> Tensor:
        """Return a copy of a batch's labels, since the step may change them."""
        fields = tensors(batch)
        value = label_fn(batch) if label_fn is not None else fields[self.number or 0]
        labels = labels_by_position(value, count, self.layer, self.rank, fields)
        if labels is None:
            raise ProbeError(f"{self.origin} must have a label for each position in every batch.")
        return labels.clone()

    def is_usable(self, labels: Tensor) -> Tensor:
        ignored = torch.tensor(self.ignored, dtype=torch.float64, device="cpu")
        return labels.isfinite() & ~torch.isin(labels.double(), ignored)


class Candidates(NamedTuple):
    """Some tokens of one sample, in the order of the draw. A position is a fraction of each axis."""

    positions: Tensor
    labels: Tensor | None


class DrawnTokens(NamedTuple):
    """Token k lies in sample `owners[k]`, which ascend, at `positions[k]`."""

    owners: list[int]
    positions: Tensor
    labels: Tensor | None


def candidates_per_sample(tokens: int, samples: int) -> int:
    return min(tokens, _SPARE * math.ceil(tokens / samples))


@dataclass(frozen=True, kw_only=True)
class TokenPlan:
    """The part of a `Plan` for `points="tokens"`.

    Attributes:
        grids: By layer, where its tokens lie.
        drawn_at: The layer among whose positions the tokens are drawn, unless there is a map of labels.
        uses_sample_labels: Whether each token gets the label of its sample.
        is_text: Whether to skip each sample's first token, in which language models park huge values.
    """

    grids: Mapping[str, Grid]
    drawn_at: LayerSpec
    labels: TokenLabels | None
    uses_sample_labels: bool
    is_text: bool

    def _candidates_of(self, sizes: Shape, labels: Tensor | None, most: int, generator: torch.Generator) -> Candidates:
        usable = torch.ones(math.prod(sizes), dtype=torch.bool, device="cpu")
        if labels is not None and self.labels is not None:
            usable = self.labels.is_usable(labels.flatten())
        if self.is_text:
            usable[0] = False
        cells = usable.nonzero().flatten()
        cells = cells[torch.randperm(len(cells), generator=generator, device="cpu")[:most]]
        centres = torch.stack(torch.unravel_index(cells, sizes), 1).double() + 0.5
        positions = centres / torch.tensor(sizes, device="cpu")
        return Candidates(positions, None if labels is None else labels.flatten()[cells])

    def candidates(
        self, tensor: Tensor, mask: Tensor | None, labels: Tensor | None, samples: range, most: int, seed: int
    ) -> dict[int, Candidates]:
        """Return up to `most` real, labelled tokens of each sample of a batch.

        Each sample has a generator of its own, so that batching and padding play no part.
        """
        grid = self.grids[self.drawn_at.name]
        sizes = tuple(grid.arrange(tensor).shape[1 : 1 + grid.rank] if labels is None else labels.shape[1:])
        masks = None if mask is None else mask.cpu()
        found = {}
        for row, sample in enumerate(samples):
            own_labels = None if labels is None else labels[row].cpu()
            if masks is not None:
                sizes = (int(masks[row].sum()),)
                if own_labels is not None:
                    own_labels = own_labels[: masks.shape[1]][masks[row]]
            found[sample] = self._candidates_of(sizes, own_labels, most, seeded("tokens", seed, sample))
        return found

    def draw(self, candidates: list[Candidates], size: int, seed: int) -> DrawnTokens:
        """Take every sample's first candidate, then every sample's second, and so on until there are `size`."""
        counts = torch.tensor([len(each.positions) for each in candidates], device="cpu")
        if counts.sum() < 2:
            raise ProbeError(
                "The probe has fewer than 2 tokens that are real and not ignored. "
                "Pass more data, or a `label_fn` that returns None."
            )
        owners = torch.arange(len(counts), device="cpu").repeat_interleave(counts)
        rounds = torch.arange(len(owners), device="cpu") - (counts.cumsum(0) - counts)[owners]
        turns = torch.randperm(len(counts), generator=seeded("token order", seed), device="cpu")
        chosen = (rounds * len(counts) + turns[owners]).argsort()[:size].sort().values
        positions, labels = zip(*candidates, strict=True)
        own_labels = None if self.labels is None else torch.cat(labels)[chosen]
        return DrawnTokens(owners[chosen].tolist(), torch.cat(positions)[chosen], own_labels)
