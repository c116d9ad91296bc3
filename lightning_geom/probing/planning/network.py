"""What the trials tell of a network besides its layers: its memory, its first weights, and what it trains."""

import math
from collections.abc import Sequence

from torch import nn

from lightning_geom.probing.planning.specs import SpecBuilder
from lightning_geom.probing.planning.trials import Trials
from lightning_geom.probing.reading.input_statistics import FIRST_WEIGHTS_PREFIX
from lightning_geom.probing.reading.layer_spec import LayerSpec
from lightning_geom.probing.reading.names import has_weights
from lightning_geom.probing.reading.output import OutputSpec
from lightning_geom.runtime.state.allocation import LIVE_TENSORS

_MIXING_LAYERS = (nn.Linear, nn.modules.conv._ConvNd, nn.RNNBase)


def sample_bytes(trials: Trials, layers: Sequence[LayerSpec], output: OutputSpec | str) -> int:
    """Return roughly the most memory that a pass up to the last layer and the output holds at once, for each sample."""
    trace = trials.trace
    end = max(trace.time_of(layer.place) for layer in layers)
    if isinstance(output, OutputSpec):
        end = max(end, trace.calls[output.source.after].finished)
    sizes = [call.largest_bytes for call in trace.calls.values() if call.finished <= end]
    values = [trials.value(place) for place in trials.places if trace.time_of(place) <= end]
    sizes += [math.prod(value.shape) * value.dtype.itemsize for value in values]
    return LIVE_TENSORS * max(sizes) // trace.count


def raw_inputs(trials: Trials, layers: Sequence[LayerSpec]) -> list[LayerSpec]:
    """Return the inputs that are computed from the batch without weights, and so stay the same in training."""
    found = []
    for layer in layers:
        lineage = trials.value(layer.place).lineage
        is_embedding = layer.place.side == "output" and has_weights(trials.module_at(layer.place))
        if layer.is_input and lineage.fields and not (is_embedding or lineage.modules):
            found.append(layer)
    return found


def first_weight_inputs(trials: Trials, builder: SpecBuilder, inputs: Sequence[LayerSpec]) -> list[LayerSpec]:
    """Return, for each input, what the first weights get of it. The model may have normalised it by then."""
    found = {}
    for layer in inputs:
        entries = trials.value(layer.place).lineage.entries
        for place in trials.places:
            lineage = trials.value(place).lineage
            is_first = place.side == "input" and not lineage.depth and bool(lineage.entries & entries)
            if is_first and isinstance(trials.module_at(place), _MIXING_LAYERS) and trials.rows(place).layout:
                name = FIRST_WEIGHTS_PREFIX + trials.names[place.call]
                found[name] = builder.build(name, place, layer.place, None)
                break
    return list(found.values())


def batch_norms(trials: Trials, layers: Sequence[LayerSpec]) -> dict[str, int]:
    """Return, by BatchNorm module, the position in `layers` of the first layer that follows it."""
    trace = trials.trace
    found: dict[str, int] = {}
    for call in trace.calls.values():
        if isinstance(trials.modules[call.module], nn.modules.batchnorm._BatchNorm):
            later = [k for k, layer in enumerate(layers) if layer.input and trace.time_of(layer.place) >= call.finished]
            if later:
                found.setdefault(call.module, later[0])
    return found


def trained_modules(trials: Trials) -> list[str]:
    """Return the names of the modules whose weights affect the loss, or else the output, and that are no teachers."""
    trace = trials.trace
    outputs = [call.output for call in trials.calls_on_path if call.output is not None]
    bits = trace.modules_in_loss or (outputs[-1].lineage.modules if outputs else 0)
    on_path = {call.module for call in trials.calls_on_path if call.output is not None}
    return [name for name in trace.module_names(bits) if name in on_path and name not in trials.teachers]
