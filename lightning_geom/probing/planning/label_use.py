"""Finding what the user's step does with each part of the batch that could be the labels."""

from collections.abc import Sequence
from typing import Any

from lightning_geom.probing.planning.padding import Padding
from lightning_geom.probing.planning.trials import Trials
from lightning_geom.probing.reading.layer_spec import LayerSpec
from lightning_geom.probing.reading.names import has_weights
from lightning_geom.probing.samples.labels import LabelUse, LossField


def _network_fields(trials: Trials) -> set[int]:
    """Return the numbers of the fields that enter a module with weights."""
    trace = trials.trace
    values = [trace.value(place) for place in trace.entries if has_weights(trials.module_at(place))]
    return {number for value in values if value is not None for number in value.lineage.fields}


def _loss_fields(trials: Trials, layers: Sequence[LayerSpec], lengths: set[Any]) -> list[LossField]:
    """Return the fields that the loss compares the output with, and whose name and place would not have told."""
    trace = trials.trace
    if len({len(each.fields) for each in trials.traces}) > 1:  # A field's number then differs from batch to batch.
        return []
    inputs = {number for layer in layers for number in trials.value(layer.place).lineage.fields}
    targets = trace.observed.class_targets | trace.observed.regression_targets
    numbers = targets - inputs - lengths - _network_fields(trials) - set(trace.label_fields.values())
    return [LossField(number, trace.fields[number].path) for number in sorted(numbers)]


def find_label_use(trials: Trials, layers: Sequence[LayerSpec], paddings: list[Padding]) -> LabelUse:
    trace = trials.trace
    observed = trace.observed
    lengths = {padding.mask.key for padding in paddings if padding.mask.rule == "lengths"}
    network_fields = _network_fields(trials)
    use = LabelUse(loss_fields=_loss_fields(trials, layers, lengths))
    candidates = {**trace.label_fields, **{field: field.number for field in use.loss_fields}}
    for key, number in candidates.items():
        reached = [layer for layer in layers if number in trials.value(layer.place).lineage.fields]
        if reached:
            use.first_layer_reached[key] = reached[0].name
        if number in observed.class_targets:
            use.as_classes.add(key)
        if number in observed.regression_targets:
            use.as_targets.add(key)
        if number in lengths or number in network_fields:
            use.not_targets.add(key)
        if number in observed.used_as_numbers or number in lengths:
            use.as_numbers.add(key)
        # In `(x, y)`, a model may well be given the labels. In a longer tuple, what it is given are features.
        is_feature = isinstance(key, int) and len(trace.fields) > 2 and (reached or number in trace.given_fields)
        has_own_tower = any(layer.is_input and trials.value(layer.place).lineage.fields == {number} for layer in layers)
        if is_feature or has_own_tower:
            use.as_inputs.add(key)
    use.ignored = set(observed.ignored_labels)
    use.outputs = trials.value(trials.places[-1]).lineage.width
    use.has_loss = observed.has_loss
    return use
