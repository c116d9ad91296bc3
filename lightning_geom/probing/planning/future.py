"""Finding whether a model that predicts the next position of a sequence can see that position."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from lightning_geom.probing.planning.loss_experiments import TokenChange
from lightning_geom.probing.planning.trace import Comparison
from lightning_geom.probing.planning.trials import Trials
from lightning_geom.probing.reading.hooks import Place
from lightning_geom.runtime.batches import sample_axes

_LEAST_MATCHES = 6
# A prediction sees its target if it moves by this fraction of what the target's own position does. New
# attention passes on little, and a causal model nothing but rounding errors.
_NOTICEABLE = 3e-5


def _arrangements(target: Tensor, shape: tuple[int, ...], axis: int) -> Iterator[Tensor]:
    """Yield a target, which may be flattened, in each form that could line up with a field of this shape."""
    for length in (shape[axis], shape[axis] - 1):
        wanted = (*shape[:axis], length, *shape[axis + 1 :])
        if target.numel() == math.prod(wanted):
            yield target.reshape(wanted)
            if len(wanted) == 2:
                yield target.reshape(wanted[::-1]).T


def _change_of_target(field: Tensor, target: Tensor, ignored_label: int | None) -> tuple[int, list[int]] | None:
    """If `target` is `field` one position later, return a position to change, with the samples in which it counts.

    Both have the samples first and the positions second.
    """
    later, target = field[:, 1:], target[:, : field.shape[1] - 1].to(field.dtype)
    counts = torch.ones_like(target, dtype=torch.bool) if ignored_label is None else target != ignored_label
    telling = (counts & (later != field[:, :-1])).reshape(*later.shape[:2], -1).any(2)
    if telling.sum() < _LEAST_MATCHES or not torch.equal(later[counts], target[counts]):
        return None
    positions = telling[:, :-1].any(0).nonzero()[:, 0]  # The model may not be given the last one.
    if len(positions) == 0:
        return None
    position = int(positions[len(positions) // 2])
    return position + 1, telling[:, position].nonzero()[:, 0].tolist()


def shifted_input(trials: Trials, comparison: Comparison) -> TokenChange | None:
    """Return a change to one target in the model's input, if the targets are that input shifted by one."""
    trace, target = trials.trace, comparison.target_values
    if target is None or len({len(each.fields) for each in trials.traces}) > 1:
        return None
    entering = [value.lineage.fields for place in trace.entries if (value := trace.value(place))]
    for number in sorted(comparison.output.fields):
        field = trace.fields[number].tensor
        # An autoencoder of texts gives one field to its encoder and to its decoder.
        if field.ndim < 2 or field.layout != torch.strided or sum(fields == {number} for fields in entering) > 1:
            continue
        shapes = [each.fields[number].tensor.shape for each in trials.traces]
        for sample_axis in sample_axes(shapes, [each.count for each in trials.traces])[:1]:
            for axis in (axis for axis in range(field.ndim) if axis != sample_axis and field.shape[axis] > 2):
                for arranged in _arrangements(target, tuple(field.shape), axis):
                    ours, theirs = (each.movedim((sample_axis, axis), (0, 1)) for each in (field, arranged))
                    if (found := _change_of_target(ours, theirs, comparison.ignored_label)) is not None:
                        return TokenChange(number, sample_axis, axis, *found)
    return None


def _position_axes(trials: Trials, place: Place, length: int) -> list[int]:
    """Return the axes at `place`, once the samples come first, that could hold the positions."""
    layout = trials.rows(place).layout
    value = trials.value(place)
    if layout is None or layout.kind == "nodes" or value.is_placeholder or value.is_packed:
        return []
    shape = layout.shape(value.shape, trials.trace.count)
    return [axis for axis, size in enumerate(shape) if axis and size in (length, length - 1)]


def place_that_sees(
    trials: Trials, change: TokenChange, experiment: Callable[[Place, TokenChange], list[Tensor]]
) -> Place | None:
    """Return the last place with positions, if there the position before the changed one moves."""
    trace = trials.trace
    length = trace.fields[change.field].tensor.shape[change.position_axis]
    places = [place for place in trials.places_on_path if change.field in trials.value(place).lineage.fields]
    places = [place for place in places if trials.response(place).changes and _position_axes(trials, place, length)]
    if not places or trials.response(places[-1]).is_unsteady:
        return None
    place = places[-1]
    layout = trials.rows(place).layout
    assert layout is not None
    before, after = (layout.arrange(each, trace.count, ())[0][change.samples] for each in experiment(place, change))
    rounding = 4 * torch.finfo(before.dtype).eps

    def moves_too_early(axis: int) -> bool:
        moved = (after - before).movedim(axis, 0).abs().double()
        size = before.select(axis, change.position - 1).abs().double().norm()
        return bool(
            moved[change.position - 1].norm() > max(_NOTICEABLE * moved[change.position].norm(), rounding * size)
        )

    # If the features happen to be as many as the positions, one axis that is causal is enough.
    return place if all(map(moves_too_early, _position_axes(trials, place, length))) else None
