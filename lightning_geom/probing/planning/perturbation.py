"""Experiments on a trial batch: changing a sample, its padding or a part of its image, and seeing what moves.

These functions work on one batch, inside a pass that `TrialRunner` runs.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_geom.functional._arithmetic import full_precision, seeded
from lightning_geom.probing.planning.trace import Response, Trace
from lightning_geom.probing.reading.batch_reader import BatchReader
from lightning_geom.probing.reading.hooks import (
    Activation,
    CallId,
    Place,
    StopPass,
    Watcher,
    activations,
    main_input,
    unpack,
)
from lightning_geom.probing.reading.layer_spec import LayerSpec
from lightning_geom.probing.reading.masks import Mask
from lightning_geom.probing.reading.points import sample_rows
from lightning_geom.probing.reading.pooling import as_real
from lightning_geom.runtime.batches import assigns_nodes, image_lists, primary, sample_axes, tensors
from lightning_geom.runtime.passes import Caller
from lightning_geom.runtime.state.screen import unjournaled
from lightning_geom.runtime.state.tensors import is_whole

Summaries = dict[Place, Tensor]
Edit = Callable[[Place, Tensor], None]


@full_precision()
def _summary(activation: Activation) -> Tensor:
    """Return a matrix over the tensor's two leading axes, in which a change to any entry shows."""
    tensor = as_real(unpack(activation)[0].detach())
    second = tensor.shape[1] if tensor.ndim > 1 else 1
    cells = tensor.reshape(len(tensor), second, math.prod(tensor.shape[2:]))
    weights = torch.arange(cells.shape[2], device=cells.device, dtype=torch.float32).mul_(2.4).cos_()
    return (cells.float() @ weights).nan_to_num_(0, 0, 0)


class _Summariser(Watcher):
    def __init__(self, modules: Mapping[str, nn.Module], trace: Trace, edit: Edit | None) -> None:
        super().__init__({call_id.module: modules[call_id.module] for call_id in trace.calls})
        self._trace = trace
        self._edit = edit
        self._last = next(reversed(list(trace.calls)))
        self.found: Summaries = {}

    def _add(self, place: Place, activation: Activation) -> None:
        if self._edit is not None and isinstance(activation, Tensor):
            self._edit(place, activation.detach())
        self.found[place] = _summary(activation)

    def enter(self, call_id: CallId, arguments: dict[str, Any]) -> None:
        if (tensor := main_input(arguments)) is not None:
            self._add(Place(call_id, "input"), tensor)

    def leave(self, call_id: CallId, output: Any) -> None:
        place = Place(call_id, "output")
        value = self._trace.value(place)
        if value is not None and value.index < len(found := activations(output)):
            self._add(place, found[value.index])
        if call_id == self._last:
            raise StopPass


def summarise(
    modules: Mapping[str, nn.Module], caller: Caller, trace: Trace, batch: Any, edit: Edit | None = None
) -> Summaries:
    """Run `batch`, and return a summary of each tensor of `trace`. `edit` may first change each in place."""
    summariser = _Summariser(modules, trace, edit)
    summariser.watch(lambda: caller.run(batch))
    with unjournaled():  # MPS has no float64.
        return {place: summary.cpu().double() for place, summary in summariser.found.items()}


def _rescaled(tensor: Tensor) -> Tensor:
    draws = torch.rand(tensor.shape, generator=seeded("change"), dtype=torch.float32, device="cpu")
    return tensor * (1 - draws / 2).to(tensor)


def _changed_entries(own: Tensor, donor: Tensor, padding: int) -> Tensor:
    """Return other values for one sample that are as valid as its own, with the same padding.

    A whole number may be an index, also when it is stored as a float. It is only ever replaced by the donor's.
    """
    is_swapped = is_whole(own) & is_whole(donor) & (own != padding) & (donor != padding)
    changed = torch.where(is_swapped, donor, own)
    if own.is_floating_point() or own.is_complex():
        changed = torch.where(is_whole(own), changed, _rescaled(own))
        if changed.equal(own):  # Binary features have nothing to change but their zeros.
            return donor
    return changed


def _change_rows(tensor: Tensor, rows: Tensor) -> None:
    """Change `rows` of `tensor` in place. Their donors are the rows that follow them."""
    own = tensor[rows]
    if tensor.is_floating_point() or tensor.is_complex():
        padding = 0
    else:
        padding = int(tensor.flatten().cpu().long().mode().values) if tensor.ndim > 1 else -1
    tensor[rows] = _changed_entries(own, tensor.roll(-len(own), 0)[rows], padding)


def change_sample(batch: Any, traces: Sequence[Trace], sample: int) -> None:
    """Change one sample in place, in the batch of the last trace."""
    count = traces[-1].count
    # A tuple of three tensors looks like a list of three images, but it has as many fields in the other trial.
    is_stacked = len(traces) > 1 and len(traces[0].fields) == len(traces[-1].fields)
    if not is_stacked and (lists := image_lists(batch, count)) and len(lists[0][0]) <= 4:
        for images in lists:
            image = images[sample].detach()
            image.copy_(image.flip(-1) if is_whole(image).all() else _rescaled(image))
        return
    leaves = tensors(batch)
    of_first_loader = {id(tensor) for tensor in tensors(primary(batch))}
    node_owners = next((tensor for tensor in leaves if assigns_nodes(tensor, count)), None)
    usable = {
        number: tensor.detach()
        for number, tensor in enumerate(leaves)
        if id(tensor) in of_first_loader and tensor.ndim and tensor.layout == torch.strided and not tensor.is_nested
    }
    # Masks, lengths and labels stay, unless the batch has nothing else.
    content = {n: t for n, t in usable.items() if t.is_complex() or not ((t == 0) | (t == 1)).all()} or usable
    content = {n: t for n, t in content.items() if t.ndim > 1 or t.is_floating_point()} or content
    for number, tensor in content.items():
        axes = sample_axes([trace.fields[number].tensor.shape for trace in traces], [trace.count for trace in traces])
        if node_owners is not None and len(tensor) == len(node_owners):
            _change_rows(tensor, node_owners.to(tensor.device) == sample)
        elif axes:
            _change_rows(tensor.movedim(axes[0], 0), torch.tensor([sample], device=tensor.device))


def differs(before: Tensor, after: Tensor | None, dtype: torch.dtype) -> bool:
    """Return whether two summaries differ by more than rounding, which on a GPU is not the same in each pass."""
    if after is None or after.shape != before.shape:
        return True
    tolerance = max(1e-3, 4 * torch.finfo(dtype).eps)
    return bool((after - before).norm() > tolerance * before.norm())


def makes_other_calls(first: Summaries, second: Summaries) -> bool:
    """Return whether two passes part at a tensor of another length, as when one runs the network on something else."""
    parting = next((place for place in first if differs(first[place], second.get(place), torch.float32)), None)
    return parting is not None and parting in second and len(first[parting]) != len(second[parting])


def _response(summary: Tensor, reseeded: Tensor | None, changed: dict[int, Tensor], dtype: torch.dtype) -> Response:
    response = Response(is_random=differs(summary, reseeded, dtype))
    rounding = 0.0
    if reseeded is not None and reseeded.shape == summary.shape:
        by_row = (reseeded - summary).norm(dim=1)
        if response.is_random:
            response.random_rows = by_row > 1e-3 * by_row.max()
        else:
            rounding = float(by_row.square().sum())
    response.noise = max(100 * rounding, 1e-12 * float(summary.square().sum()))
    for sample, after in changed.items():
        if after.shape == summary.shape and (change := (after - summary).square_()).sum() > response.noise:
            response.changes[sample] = change.sum(1), change.sum(0)
    return response


def compare(
    trace: Trace, base: Summaries, reseeded: Summaries, changed: Mapping[int, Summaries]
) -> dict[Place, Response]:
    """Return each tensor's response, from a plain pass, one with another seed, and one for each changed sample."""
    responses = {}
    for place, summary in base.items():
        if (value := trace.value(place)) is not None:
            after = {sample: summaries[place] for sample, summaries in changed.items() if place in summaries}
            responses[place] = _response(summary, reseeded.get(place), after, value.dtype)
    return responses


def top_right(sizes: Sequence[int]) -> tuple[slice, ...]:
    """Return the index of the first half of each axis of a map, but the second half of its last axis."""
    *others, last = sizes
    return (*(slice(0, math.ceil(size / 2)) for size in others), slice(last // 2, None))


def change_top_right(maps: Tensor, rank: int) -> None:
    """Mirror the top right part of each sample in place. `rank` axes of positions follow the axis of samples."""
    part = maps[(slice(None), *top_right(maps.shape[1 : 1 + rank]))]
    part.copy_(part.flip(tuple(range(part.ndim))))


class PaddingReader(BatchReader):
    """Keeps the rows of one batch. Given the masks of an earlier pass, it changes the padding of the network's inputs.

    Args:
        keeps_zeros: Whether to leave padding of zeros as it is. To a convolution, it is the end of the sequence.
    """

    def __init__(
        self,
        modules: dict[str, nn.Module],
        layers: Sequence[LayerSpec],
        count: int,
        earlier_masks: Mapping[Mask, Tensor],
        keeps_zeros: bool,
    ) -> None:
        super().__init__(modules, layers, count, self._keep)
        self._earlier_masks = earlier_masks
        self._keeps_zeros = keeps_zeros
        self.rows: dict[str, Tensor] = {}

    def _keep(self, layer: LayerSpec, tensor: Tensor, mask: Tensor | None) -> None:
        self.rows[layer.name] = sample_rows(layer, tensor, mask, self.count).cpu().to(torch.float64, copy=True)

    def inspect(self, layer: LayerSpec, tensor: Tensor) -> None:
        if layer.mask is None or layer.mask not in self._earlier_masks:
            return
        if not layer.is_input or not tensor.is_floating_point():
            return
        real = self._earlier_masks[layer.mask].to(tensor.device)
        padding = ~nn.functional.pad(real, (0, tensor.shape[1] - real.shape[1]))
        if self._keeps_zeros and not tensor[padding].any():
            return
        entries = tensor[~padding]
        if bool(is_whole(tensor).all()):  # They may be indices, so only real entries can take their place.
            tensor[padding] = entries[torch.arange(int(padding.sum()), device=tensor.device) % len(entries)]
        else:
            noise = torch.randn(tensor[padding].shape, generator=seeded("padding"), dtype=torch.float32, device="cpu")
            tensor[padding] += noise.to(tensor) * entries.std()
