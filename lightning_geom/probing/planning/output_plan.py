"""Choosing where to read a model's predictions: at its loss, or else at its last module."""

import math
from collections.abc import Sequence

from torch import nn

from lightning_geom.probing.planning.features import LINEAR_LAYERS
from lightning_geom.probing.planning.trace import Comparison, Trace
from lightning_geom.probing.planning.trials import Trials
from lightning_geom.probing.reading.hooks import Place
from lightning_geom.probing.reading.layer_spec import LayerSpec, Layout
from lightning_geom.probing.reading.output import OutputSpec, class_axis
from lightning_geom.probing.reading.taps import ModuleOutput

# An output is too large if a sample has more entries than this, and than several of the largest measured layer.
_CHEAP_ENTRIES = 65_536
_CHEAP_LAYERS = 4
_MOST_TARGETS = 4096
_TOO_LARGE = "the output is too large to compute cheaply"


def main_comparison(trace: Trace) -> Comparison | None:
    """Return the comparison of the deepest output. A difference from the network's own input counts last."""

    def rank(comparison: Comparison) -> tuple[bool, int]:
        has_own_target = comparison.kind != "numbers" or not comparison.target.fields & comparison.output.fields
        return has_own_target, comparison.output.depth

    return max(trace.inspection.comparisons, key=rank, default=None)


def comparisons(trials: Trials) -> list[Comparison]:
    """Return the main comparison of each trial, or none unless all trials have one."""
    found = [comparison for trace in trials.traces if (comparison := main_comparison(trace)) is not None]
    return found if len(found) == len(trials.traces) else []


def module_name(trials: Trials, place: Place) -> str:
    """Return a name for messages: that of the innermost module which gives the tensor at `place`."""
    identity = trials.value(place).identity
    givers = [call for call in trials.trace.calls.values() if call.output and call.output.identity == identity]
    name = trials.names[givers[0].id] if givers else trials.name(place)
    return name or "the model"


def last_module_before(trials: Trials, comparison: Comparison) -> str:
    """Return the name of the last module that the output of a comparison comes from."""
    end = trials.trace.calls[comparison.operation.after].finished
    output = comparison.output
    calls = [call for call in trials.trace.calls.values() if call.finished <= end and call.output is not None]
    feeding = [call for call in calls if call.output and not call.output.lineage.modules & ~output.modules]
    return module_name(trials, (feeding or calls)[-1].output_place) if calls else "the model"


def _extra_cost(trials: Trials, layers: Sequence[LayerSpec], entries: int, depth: int) -> str | None:
    """Return why going on from the last layer to an output of this size and depth is too costly, if it is."""
    values = [trials.value(layer.place) for layer in layers]
    largest = max(math.prod(value.shape) for value in values)
    if entries > max(_CHEAP_ENTRIES * trials.trace.count, _CHEAP_LAYERS * largest):
        return _TOO_LARGE
    if any(trials.value(place).is_placeholder for place in trials.places_on_path):
        return _TOO_LARGE
    reached = max(value.lineage.depth for value in values)
    if depth - reached > max(2, reached):
        return "the output comes long after the last measured layer, where the pass stops"
    return None


def _predictions_per_sample(comparison: Comparison, count: int) -> float:
    shape = comparison.output_shape
    if comparison.kind == "classes":
        return math.prod(shape) / shape[class_axis(shape, comparison.target_shape, comparison.operation)] / count
    return math.prod(shape) / count


def _obstacle_at_loss(trials: Trials, found: list[Comparison], layers: Sequence[LayerSpec]) -> str | None:
    last, count = found[-1], trials.trace.count
    if len({comparison.operation for comparison in found}) > 1:
        return "the step does not reach its loss in the same way on every batch"
    each = _predictions_per_sample(last, count)
    if last.target.fields & last.output.fields and (last.kind != "classes" or each <= 1):
        return "the loss compares the output with what the model is given"
    if last.target.is_mixed_on_purpose or any(trials.rows(x.place).mixes_samples for x in layers if x.is_input):
        return "the step mixes or picks samples or labels"
    if last.kind == "binary" and each > 1 and (len(last.output_shape) < 3 or last.output_shape[1] > 1):
        return "each sample has several binary labels"
    is_padded = any(layer.mask is not None and layer.mask.marks_padding for layer in layers)
    if each > 1 and not last.is_reduced and (last.kind != "numbers" or (is_padded and len(last.output_shape) > 2)):
        return "the step weights or masks its loss position by position"
    if last.kind == "numbers" and each > 1 and last.output_shape[0] != count:
        return "the targets of the loss do not come sample by sample"
    if last.kind == "numbers" and each > _MOST_TARGETS:
        return _TOO_LARGE
    return _extra_cost(trials, layers, math.prod(last.output_shape), last.output.depth)


def _at_loss(trials: Trials, found: list[Comparison], layers: Sequence[LayerSpec]) -> OutputSpec | str:
    last = found[-1]
    return _obstacle_at_loss(trials, found, layers) or OutputSpec(
        source=last.operation,
        layer=last_module_before(trials, last),
        kind=last.kind,
        output_argument=last.output_argument,
        target_argument=last.target_argument,
        threshold=last.threshold,
        ignored_label=last.ignored_label,
        has_positions=last.kind != "numbers" and _predictions_per_sample(last, trials.trace.count) > 1,
    )


def _threshold(trials: Trials, place: Place) -> float | None:
    """Return where a lone output turns from class 0 to class 1, if the module that gives it tells."""
    module = trials.modules.get(module_name(trials, place))
    if isinstance(module, nn.Sigmoid):
        return 0.5
    return 0.0 if isinstance(module, LINEAR_LAYERS) else None


def _at_last_module(trials: Trials, layers: Sequence[LayerSpec]) -> OutputSpec | str:
    outputs = [place for place in trials.places_on_path if place.side == "output" and trials.is_data(place)]
    if not outputs:
        return "no loss was seen"
    place = max(reversed(outputs), key=lambda place: trials.value(place).lineage.depth)
    values = trials.values(place)
    is_vector = all(len(value.shape) <= 2 or math.prod(value.shape[2:]) == 1 for value in values)
    is_fixed = len({value.shape[1:] for value in values}) == 1
    if trials.rows(place).layout != Layout("axis") or not is_vector or not is_fixed or values[-1].is_packed:
        return "no loss was seen to compare the output with labels, and it is not one vector for each sample"
    return _extra_cost(trials, layers, math.prod(values[-1].shape), values[-1].lineage.depth) or OutputSpec(
        source=ModuleOutput(place.call, values[-1].index),
        layer=module_name(trials, place),
        kind="free",
        threshold=_threshold(trials, place),
    )


def plan_output(trials: Trials, layers: Sequence[LayerSpec]) -> OutputSpec | str:
    """Return where to read the predictions, or why there is no score."""
    found = comparisons(trials)
    return _at_loss(trials, found, layers) if found else _at_last_module(trials, layers)
