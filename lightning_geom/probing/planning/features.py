"""Finding a network's features: what its head or its projection head reads, or an autoencoder's code."""

import math
import re

from torch import nn

from lightning_geom.probing.planning.trace import Call, Trace
from lightning_geom.probing.planning.trials import Trials
from lightning_geom.probing.reading.hooks import Place
from lightning_geom.probing.reading.score import USED_FRACTION

LINEAR_LAYERS = (nn.Linear, nn.modules.conv._ConvNd)
EMBEDDING = re.compile(r"(^|[._])(enc|encoder|backbone|projector|projection_head|mu)$")

_BACKBONE = re.compile(r"(^|[._])(enc|encoder|backbone)$")
_PROJECTOR = re.compile(r"(projector|proj(ection)?_head)$")


def decoder_start(calls: list[Call]) -> int | None:
    """Return when a module that is named like a decoder starts, if one named like an encoder has finished by then."""
    ends = [call.finished for call in calls if re.search(r"(^|[._])enc$|encoder$", call.module)]
    starts = [call.started for call in calls if re.search(r"(^|[._])dec$|decoder$", call.module)]
    return min((start for start in starts if ends and start > min(ends)), default=None)


def _weighted(trials: Trials, calls: list[Call]) -> list[Call]:
    return [call for call in calls if isinstance(trials.modules[call.module], LINEAR_LAYERS)]


def _input_of(trials: Trials, head: Call, calls: list[Call], chosen: list[Call]) -> Place | None:
    """Return where to read what `head` gets: at a chosen layer if possible. None if it is the network's first layer."""
    if head.input is None:
        return None
    earlier = [call for call in [*reversed(chosen), *reversed(calls)] if call.finished < head.started]
    for call in earlier:
        if call.output is not None and call.output.identity == head.input.identity:
            return call.output_place
    given = Place(head.id, "input")
    return given if earlier and trials.rows(given).layout else None


def _gives_predictions(trials: Trials, head: Call, label_width: int) -> bool:
    """Return whether a loss compares the output of `head` with labels, or, with no loss, whether it fits them."""
    assert head.output is not None
    trace, lineage = trials.trace, head.output.lineage
    if trace.observed.has_loss:
        return any(each.output.depth == lineage.depth for each in trace.inspection.comparisons)
    return label_width >= USED_FRACTION * (lineage.width or math.inf)


def _head_input(trials: Trials, calls: list[Call], chosen: list[Call], label_width: int) -> Place:
    """Return where to read what the last weighted layer gets. If there is no head, that is the last chosen layer."""
    last_chosen = chosen[-1].output_place
    if not (weighted := _weighted(trials, calls)):
        return last_chosen
    head = weighted[-1]
    around = [call for call in chosen if head.is_inside(call)]
    # A name such as `backbone` does not make an embedding of the logits.
    holds_head = all(EMBEDDING.search(call.module) for call in around) and _gives_predictions(trials, head, label_width)
    if around and not holds_head:
        return last_chosen
    return _input_of(trials, head, calls, chosen) or last_chosen


def _parts(trials: Trials, calls: list[Call]) -> list[Call]:
    """Return the largest parts with weights that the network is a chain of."""
    if not (weighted := _weighted(trials, calls)):
        return []
    holding = [call for call in calls if any(each is call or each.is_inside(call) for each in weighted)]
    partial = [call for call in holding if not all(each.is_inside(call) for each in weighted)]
    return [call for call in partial if not any(map(call.is_inside, partial))]


def _projection_head(trials: Trials, calls: list[Call]) -> Call | None:
    """Return the perceptron at the end of a self-supervised network, which is thrown away after training.

    It is named so, or the step runs several views through it. A predictor or prototypes may follow it.
    """
    parts, weighted = _parts(trials, calls), _weighted(trials, calls)
    has_views = trials.path.views > 1 or any(call.output and call.output.lineage.joins_views for call in parts)
    found = None
    for part in reversed(parts[1:]):
        layers = [call for call in weighted if call is part or call.is_inside(part)]
        if _BACKBONE.search(part.module) or any(call.output and len(call.output.shape) != 2 for call in layers):
            break
        if _PROJECTOR.search(part.module) or (has_views and len(layers) > 1):
            found = part
    return found


def _fields_of_network(trace: Trace) -> set[int]:
    return {number for place in trace.entries if (value := trace.value(place)) for number in value.lineage.fields}


def _reconstructs_input(trace: Trace) -> bool:
    """Return whether the loss compares the output with the network's whole input, or with the field that it is from."""
    inputs = {value.identity for place in trace.entries if (value := trace.value(place)) and value.lineage.fields}
    inputs |= {trace.fields[number].identity for number in _fields_of_network(trace)}
    return bool(inputs & trace.observed.compared_tensors)


def _predicts_label_of_sample(trace: Trace) -> bool:
    """Return whether the loss compares the output with one class or one number for each sample."""
    targets = (trace.observed.class_targets | trace.observed.regression_targets) - _fields_of_network(trace)
    return any(trace.fields[number].tensor.numel() == trace.count for number in targets)


def _bottleneck(trials: Trials, calls: list[Call], chosen: list[Call]) -> Place | None:
    """Return where to read the narrowest hidden tensor that some weights get. Of a sampled code, that is its mean."""
    hidden = [(call, call.input) for call in _weighted(trials, calls) if call.input and call.input.lineage.depth]
    if not hidden:
        return None
    reader, code = min(reversed(hidden), key=lambda pair: math.prod(pair[1].shape))
    place = _input_of(trials, reader, calls, chosen)
    if place is None or not trials.is_random(place):
        return place
    alike = [call.output_place for call in calls if call.output and call.output.shape == code.shape]
    steady = [each for each in alike if not trials.is_random(each) and trials.trace.time_of(each) < reader.started]
    # A mean is computed before its variance, and its name may tell too.
    means = [each for each in steady if trials.value(each).lineage.depth == code.lineage.depth]
    return next((each for each in means if EMBEDDING.search(each.call.module)), means[0] if means else place)


def find_features(trials: Trials, calls: list[Call], chosen: list[Call], label_width: int) -> Place:
    """Return the features of the network that `calls` make up, of which the `chosen` ones are measured.

    `label_width` is the number of outputs that the probe's labels call for.
    """
    head_input = _head_input(trials, calls, chosen, label_width)
    decoder = decoder_start(calls)
    before_decoder = [call for call in chosen if decoder is not None and call.finished < decoder]
    by_name = before_decoder[-1].output_place if before_decoder else head_input
    if _predicts_label_of_sample(trials.trace):
        return head_input
    if _reconstructs_input(trials.trace):
        return _bottleneck(trials, calls, chosen) or by_name
    projector = _projection_head(trials, calls)
    if projector is not None and not _gives_predictions(trials, _weighted(trials, calls)[-1], label_width):
        return _input_of(trials, projector, calls, chosen) or by_name
    return by_name
