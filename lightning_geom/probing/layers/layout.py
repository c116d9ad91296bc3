"""Where each sample lies in a layer's tensor."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lightning_geom.probing.layers.response import Response
from lightning_geom.probing.layers.tracing import Trace, Value
from lightning_geom.probing.samples.batches import assigns_nodes, sample_axes

# Shares of the response to one sample that lie in that sample's own entries.
_CERTAIN, _MISPLACED = 0.98, 0.05
REORDERED = "the model reorders the samples there"


@dataclass(frozen=True)
class Layout:
    """How the samples fill one axis.

    Kinds:
        axis: One position each.
        folded: Each sample's frames or tokens lie together.
        interleaved: Each frame's samples lie together.
        view: Several batches were joined, and ours is block `number`.
        nodes: The batch's tensor `number` gives the sample of each position.
    """

    kind: Literal["axis", "folded", "interleaved", "view", "nodes"]
    axis: int = 0
    number: int = 0

    def shape(self, shape: Sequence[int], count: int) -> tuple[int, ...]:
        """The shape that `arrange` gives. For nodes, 1 stands for their varying number."""
        rest = (size for axis, size in enumerate(shape) if axis != self.axis)
        inner = {"axis": (), "view": (), "nodes": (1,)}.get(self.kind, (shape[self.axis] // count,))
        return (count, *inner, *rest)

    def arrange(self, tensor: Tensor, count: int, fields: Sequence[Tensor]) -> tuple[Tensor, Tensor | None]:
        """`tensor` with the samples first. Nodes come padded, with their mask."""
        tensor = tensor.movedim(self.axis, 0) if self.axis else tensor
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

    def own_share(self, response: Response, trace: Trace) -> float | None:
        """The least share of the response to a sample that lies in its own entries. None if nothing moved."""
        shares = []
        for sample, changes in response.changes.items():
            by_sample = self.arrange(changes[self.axis].view(*[1] * self.axis, -1), trace.count, trace.fields)[0]
            if (total := float(by_sample.sum())) > 0:
                shares.append(float(by_sample[sample].sum()) / total)
        return min(shares, default=None)


@dataclass(frozen=True)
class Rows:
    """What is known of a tensor's rows. Without a `layout`, `problem` says why there are none."""

    layout: Layout | None
    problem: str = ""
    mixes_samples: bool = False


def _candidates(values: list[Value], traces: Sequence[Trace]) -> list[Layout]:
    if values[0].packed:
        return [Layout("axis")]
    counts, sizes = [trace.count for trace in traces], [value.shape[0] for value in values]
    found = [Layout("axis", axis) for axis in sample_axes([value.shape for value in values], counts)]
    for number in range(len(traces[0].fields)):
        owners = [trace.fields[number] for trace in traces]
        if all(
            assigns_nodes(owner, n) and len(owner) == size for owner, n, size in zip(owners, counts, sizes, strict=True)
        ):
            return [*found, Layout("nodes", number=number)]
    for axis in range(min(2, len(values[0].shape) - 1)):
        blocks = [divmod(value.shape[axis], count) for value, count in zip(values, counts, strict=True)]
        if values[0].lineage.joins_views and Layout("axis", axis) not in found:
            found += [Layout("view", axis, number) for number in range(min(whole for whole, _ in blocks))]
        elif axis == 0 and all(whole > 1 and rest == 0 for whole, rest in blocks):
            found += [Layout("folded"), Layout("interleaved")]
    return found


def find_rows(values: list[Value], response: Response, traces: Sequence[Trace], earlier: Layout | None) -> Rows:
    """Shapes suggest layouts, and the response to changed samples decides.

    Where nothing moved, as at a dead layer, `earlier` is the layout of the last tensor with the same leading size.
    """
    if any(value.lineage.routed == value.shape[0] for value in values):
        return Rows(None, "only the samples that the network picks get there")
    candidates, trace = _candidates(values, traces), traces[-1]
    shares = {layout: share for layout in candidates if (share := layout.own_share(response, trace)) is not None}
    if certain := [layout for layout, share in shares.items() if share >= _CERTAIN]:
        return Rows(certain[0])
    plain = [layout for layout in candidates if layout.kind in ("axis", "nodes")]
    plain = plain or [layout for layout in candidates if layout.kind == "view"][:1]
    if measured := [layout for layout in plain if layout in shares]:
        best = max(measured, key=shares.__getitem__)
        if shares[best] < _MISPLACED and trace.observed.sorts_samples:
            return Rows(None, REORDERED)
        return Rows(best, mixes_samples=True)
    if earlier in candidates:
        return Rows(earlier, mixes_samples=earlier in shares)
    if len(plain) == 1 or (plain and (len(values[0].shape) == 2 or trace.count == 1)):
        return Rows(plain[0])
    shape = values[-1].shape
    return Rows(None, f"its entries cannot be assigned to samples (shape {shape} for {trace.count} samples)")
