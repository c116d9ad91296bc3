"""The automatic choice of layers. Names and shapes decide here what is shown, and never what a number means."""

import re
from dataclasses import dataclass

from torch import nn

from lightning_geom.probing.layers.hooks import Place
from lightning_geom.probing.layers.names import has_weights
from lightning_geom.probing.layers.survey import Survey
from lightning_geom.probing.layers.tracing import Call

MAX_LAYERS = 16
MAX_BLOCKS = 32
# Heads, further towers and folded layers get at least this many places of their own.
_MORE_LAYERS = 4

_ACTIVATION_OR_POOL = re.compile(r"[A-Z]e?LU|GLU|Swish|swish|Mish|Activation|Tanh|tanh|[Ss]igmoid|Pool(?!er)")
_BLOCK = re.compile(r"(Block|Bottleneck|Residual|ResBlock|ResUnit|MBConv|Layer)(V?\d+d?)?$")
_EMBEDDING = re.compile(r"(^|[._])(enc|encoder|backbone|projector|projection_head|mu)$")
_NOT_ACTIVATIONS = (nn.MultiheadAttention, nn.Softmax, nn.LogSoftmax, nn.Softmin, nn.Softmax2d)
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_WEIGHTED = (nn.Linear, nn.modules.conv._ConvNd)


def _is_activation_or_pool(module: nn.Module) -> bool:
    if isinstance(module, _NOT_ACTIVATIONS):
        return False
    from_torch = any(cls.__module__ == nn.modules.activation.__name__ for cls in type(module).__mro__)
    return from_torch or bool(_ACTIVATION_OR_POOL.search(type(module).__name__))


def _is_block(call: Call, modules: dict[str, nn.Module]) -> bool:
    """A module with weighted children that is named like a block, or that is stacked and keeps its shape."""
    name, module = call.site.module, modules[call.site.module]
    weighted = any(has_weights(child) for child in module.children())
    if not name or isinstance(module, _CONTAINERS) or not weighted:
        return False
    if isinstance(module, nn.MultiheadAttention) or hasattr(module, "parametrizations"):
        return False
    stacked = isinstance(modules.get(name.rpartition(".")[0]), _CONTAINERS)
    keeps_shape = call.input is not None and call.output is not None and call.input.shape == call.output.shape
    return bool(_BLOCK.search(type(module).__name__)) or (stacked and keeps_shape)


def _same(a: Call, b: Call) -> bool:
    return a.output is not None and b.output is not None and a.output.identity == b.output.identity


def _candidates(calls: list[Call], modules: dict[str, nn.Module]) -> list[Call]:
    """Activations, pooling layers, recurrent layers, blocks, and modules that are named as giving an embedding."""
    chosen: list[Call] = []
    embeddings: list[Call] = []
    for call in calls:
        module = modules[call.site.module]
        if _is_activation_or_pool(module) or isinstance(module, nn.RNNBase) or _is_block(call, modules):
            # A block that ends in its activation would be measured twice.
            if chosen and chosen[-1].started > call.started and _same(chosen[-1], call):
                chosen.pop()
            chosen.append(call)
        elif _EMBEDDING.search(call.site.module):
            embeddings.append(call)
    # Functional activations have no module, so such a network is read at its weighted layers.
    if all("Pool" in type(modules[call.site.module]).__name__ for call in chosen):
        chosen = [call for call in calls if call in chosen or isinstance(modules[call.site.module], _WEIGHTED)]
    embeddings = [call for call in embeddings if not any(_same(call, other) for other in chosen)]
    return [call for call in calls if call in chosen or call in embeddings]


def _other_layers(calls: list[Call], modules: dict[str, nn.Module]) -> list[Call]:
    """Recurrent cells, and graph convolutions whose activations have no module."""
    has_activations = any(_is_activation_or_pool(modules[call.site.module]) for call in calls)
    return [
        call
        for call in calls
        if isinstance(module := modules[call.site.module], nn.RNNCellBase)
        or (not has_activations and type(module).__name__.endswith("Conv") and has_weights(module))
    ]


def decoder_start(calls: list[Call]) -> int | None:
    """When a module called `decoder` starts, if one called `encoder` has finished by then."""
    ends = [call.finished for call in calls if re.search(r"(^|[._])enc$|encoder$", call.site.module)]
    starts = [call.started for call in calls if re.search(r"(^|[._])dec$|decoder$", call.site.module)]
    return min((start for start in starts if ends and start > min(ends)), default=None)


def _output(call: Call) -> Place:
    return Place(call.site, "output")


def _features(survey: Survey, calls: list[Call], chosen: list[Call]) -> Place:
    """Where to read the features that the last weighted layer gets; the last chosen layer if there is no head."""
    if (decoder := decoder_start(calls)) is not None:
        # An autoencoder's head is its whole decoder.
        if code := [call for call in chosen if call.finished < decoder]:
            return _output(code[-1])
    weighted = [call for call in calls if isinstance(survey.modules[call.site.module], _WEIGHTED)]
    if not weighted or (head := weighted[-1]).input is None:
        return _output(chosen[-1])
    if any(call.started < head.started and head.finished < call.finished for call in chosen):
        return _output(chosen[-1])
    for call in [*reversed(chosen), *reversed(calls)]:
        if call.finished < head.started and call.output and call.output.identity == head.input.identity:
            return _output(call)
    given = Place(head.site, "input")
    is_first = not any(call.finished < head.started for call in calls)
    return _output(chosen[-1]) if is_first or not survey.rows(given).layout else given


def _thin(places: list[Place], most: int, keep: Place | None) -> list[Place]:
    """At most `most` of the places, evenly spread, with the first and `keep` among them."""
    if len(places) <= most:
        return places
    positions = [round(k * (len(places) - 1) / (most - 1)) for k in range(most)]
    if keep in places and (kept := places.index(keep)) not in positions:
        positions[min(range(1, most), key=lambda k: abs(positions[k] - kept))] = kept
    return [places[position] for position in positions]


def _is_inside(call: Call, other: Call) -> bool:
    return other.started < call.started and call.finished < other.finished


def _blocks(calls: list[Call], modules: dict[str, nn.Module]) -> list[Place]:
    blocks = [call for call in calls if _is_block(call, modules)]
    if len(blocks) > MAX_BLOCKS:
        # A block's halves go first. A stage that changes the shape is not what its blocks are parts of.
        whole = [call for call in blocks if call.input and call.output and call.input.shape == call.output.shape]
        blocks = [call for call in blocks if not any(_is_inside(call, other) for other in whole)]
    return _thin([_output(call) for call in blocks], MAX_BLOCKS, None)


def inner_places(survey: Survey, places: list[Place]) -> set[Place]:
    """Those that lie inside a block whose output is among the `places`, and are no block themselves."""
    calls = {place: survey.trace.calls[place.site] for place in places}
    blocks = [call for place, call in calls.items() if place.side == "output" and _is_block(call, survey.modules)]
    return {place for place, call in calls.items() if call not in blocks and any(_is_inside(call, b) for b in blocks)}


@dataclass
class Selection:
    places: list[Place]
    blocks: list[Place]  # The outputs of blocks that are not among those.
    features: Place
    unreadable: list[Place]  # They would have been chosen.
    considered: int


def select_layers(survey: Survey, unwanted: set[Place]) -> Selection:
    """Up to `MAX_LAYERS` of the network's body, a few of whatever else the step trains, and the blocks."""
    path, moment = survey.path, survey.trace.moment
    calls = [call for call in survey.trace.calls.values() if call.top in path.all and call.output is not None]
    calls = [call for call in calls if survey.is_data(_output(call))] or calls
    calls = [call for call in calls if _output(call) not in unwanted] or calls
    layouts = {call: layout for call in calls if (layout := survey.rows(_output(call)).layout)}
    readable = list(layouts)
    body = [call for call in readable if call.top in path.body and layouts[call].kind == "axis"]

    places: list[Place] = []
    if in_body := _candidates(body, survey.modules):
        features = _features(survey, body, in_body)
        places = _thin(sorted({*map(_output, in_body), features}, key=moment), MAX_LAYERS, features)
    everywhere = _candidates(readable, survey.modules) or readable[-1:]
    others = _other_layers(readable, survey.modules)
    more = [_output(call) for call in readable if call in others or (call in everywhere and call not in body)]
    places += _thin(more, max(_MORE_LAYERS, MAX_LAYERS - len(places)), None)

    main = [call for call in readable if call.top not in path.towers]
    features = _features(survey, main, [call for call in everywhere if call in main] or everywhere)
    considered = _candidates(calls, survey.modules)
    unreadable = [_output(call) for call in considered if call not in layouts]
    places = sorted({*places, features}, key=moment)
    blocks = [place for place in _blocks(everywhere, survey.modules) if place not in places]
    return Selection(places, blocks, features, unreadable, len(considered))
