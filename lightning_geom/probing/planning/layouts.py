"""Finding where each sample lies in a layer's tensor. Shapes suggest layouts, and changed samples decide."""

from collections.abc import Sequence
from dataclasses import dataclass

from lightning_geom.probing.planning.trace import Response, Trace, Value
from lightning_geom.probing.reading.layer_spec import Layout
from lightning_geom.runtime.batches import assigns_nodes, sample_axes

# Fractions of the response to one sample that lie in that sample's own entries.
_CERTAIN = 0.98
_MISPLACED = 0.05


@dataclass(frozen=True)
class SampleRows:
    """What is known of the samples in a tensor. Without a `layout`, `problem` says why it cannot be read."""

    layout: Layout | None
    problem: str = ""
    mixes_samples: bool = False
    is_reordered: bool = False


def _own_fraction(layout: Layout, response: Response, trace: Trace) -> float | None:
    """Return the least fraction of the response to a sample that `layout` assigns to it. None if nothing moved."""
    fractions = []
    for sample, changes in response.changes.items():
        along_axis = changes[layout.axis].view(*[1] * layout.axis, -1)
        by_sample = layout.arrange(along_axis, trace.count, trace.tensors)[0]
        if (total := float(by_sample.sum())) > 0:
            fractions.append(float(by_sample[sample].sum()) / total)
    return min(fractions, default=None)


def _node_field(values: list[Value], traces: Sequence[Trace]) -> int | None:
    """Return the number of a field that assigns each row of the tensor to a sample."""
    for number in range(min(len(trace.fields) for trace in traces)):
        owners = [trace.fields[number].tensor for trace in traces]
        trials = zip(owners, traces, values, strict=True)
        if all(assigns_nodes(owner, trace.count) and len(owner) == value.shape[0] for owner, trace, value in trials):
            return number
    return None


def _candidates(values: list[Value], traces: Sequence[Trace]) -> list[Layout]:
    """Return the layouts that fit the tensor's shape in every trial."""
    if values[0].is_packed:
        return [Layout("axis")]
    counts = [trace.count for trace in traces]
    found = [Layout("axis", axis) for axis in sample_axes([value.shape for value in values], counts)]
    if (number := _node_field(values, traces)) is not None:
        return [*found, Layout("nodes", number=number)]
    # Six time steps are a multiple of both two and three samples, but do not grow with them.
    has_fixed_first_axis = bool(found) and len({value.shape[0] for value in values}) < len(set(counts))
    for axis in range(min(2, len(values[0].shape) - 1)):
        multiples = [divmod(value.shape[axis], count) for value, count in zip(values, counts, strict=True)]
        if values[0].lineage.joins_views and Layout("axis", axis) not in found:
            found += [Layout("view", axis, number) for number in range(min(whole for whole, _ in multiples))]
        elif axis == 0 and not has_fixed_first_axis and all(whole > 1 and rest == 0 for whole, rest in multiples):
            found += [Layout("folded"), Layout("interleaved")]
    return found


def find_sample_rows(
    values: list[Value], response: Response, traces: Sequence[Trace], earlier: Layout | None
) -> SampleRows:
    """Return the layout of a tensor that had these `values` in the trials.

    Where nothing moved, as at a dead layer, it takes `earlier`: the layout of the last tensor of the same length.
    """
    if any(value.lineage.routed_length == value.shape[0] for value in values):
        return SampleRows(None, "it gets only some samples of each batch, as in a mixture of experts")
    trace = traces[-1]
    candidates = _candidates(values, traces)
    fractions = {layout: f for layout in candidates if (f := _own_fraction(layout, response, trace)) is not None}
    if certain := [layout for layout, fraction in fractions.items() if fraction >= _CERTAIN]:
        return SampleRows(certain[0])
    plain = [layout for layout in candidates if layout.kind in ("axis", "nodes")]
    plain = plain or [layout for layout in candidates if layout.kind == "view"][:1]
    if tested := [layout for layout in plain if layout in fractions]:
        best = max(tested, key=fractions.__getitem__)
        if fractions[best] < _MISPLACED and trace.observed.sorts_samples:
            return SampleRows(None, "the model reorders the samples there", is_reordered=True)
        return SampleRows(best, mixes_samples=True)
    if earlier in candidates:
        return SampleRows(earlier, mixes_samples=earlier in fractions)
    if len(plain) == 1 or (plain and (len(values[0].shape) == 2 or trace.count == 1)):
        return SampleRows(plain[0])
    shape = values[-1].shape
    return SampleRows(None, f"its entries cannot be assigned to samples (shape {shape} for {trace.count} samples)")
