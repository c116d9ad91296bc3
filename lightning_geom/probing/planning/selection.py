"""The automatic choice of layers. Names and shapes decide here what is shown, and never what a number means."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from torch import nn

from lightning_geom.probing.planning.activations import is_activation_or_pool
from lightning_geom.probing.planning.features import EMBEDDING, LINEAR_LAYERS, find_features
from lightning_geom.probing.planning.trace import Call
from lightning_geom.probing.planning.trials import Trials
from lightning_geom.probing.reading.functions import FunctionalActivation
from lightning_geom.probing.reading.hooks import Place
from lightning_geom.probing.reading.names import has_weights

MAX_LAYERS = 16
MAX_BLOCKS = 32
# Layers outside the main network, such as extra heads, use the remaining slots. At least this many are always shown.
_MIN_OTHER_LAYERS = 4

_BLOCK = re.compile(r"(Block|Bottleneck|Residual|ResBlock|ResUnit|MBConv|Layer)(V?\d+d?)?$")
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)

Modules = Mapping[str, nn.Module]


@dataclass(frozen=True)
class Selection:
    """The layers that are measured by default.

    Attributes:
        places: The layers, in execution order.
        extra_blocks: The outputs of blocks that are not among them. They are added if there is memory for them.
        features: The layer whose output the head reads.
        unreadable: The layers that would have been chosen, but have no row for each sample.
        considered: How many layers would have been chosen in all.
    """

    places: list[Place]
    extra_blocks: list[Place]
    features: Place
    unreadable: list[Place]
    considered: int


def _keeps_shape(call: Call) -> bool:
    return call.input is not None and call.output is not None and call.input.shape == call.output.shape


def _is_block(call: Call, modules: Modules) -> bool:
    """Return whether a module has weighted children, and is named like a block or is stacked and keeps its shape."""
    module = modules[call.module]
    if not call.module or isinstance(module, _CONTAINERS) or not any(map(has_weights, module.children())):
        return False
    if isinstance(module, nn.MultiheadAttention) or hasattr(module, "parametrizations"):
        return False
    is_stacked = isinstance(modules.get(call.module.rpartition(".")[0]), _CONTAINERS)
    return bool(_BLOCK.search(type(module).__name__)) or (is_stacked and _keeps_shape(call))


def _have_same_output(a: Call, b: Call) -> bool:
    return a.output is not None and b.output is not None and a.output.identity == b.output.identity


def _ends_in(outer: Call, inner: Call) -> bool:
    return inner.started > outer.started and _have_same_output(inner, outer)


def _candidates(calls: list[Call], modules: Modules) -> list[Call]:
    """Return the activations, pooling layers, recurrent layers and blocks, and modules named as giving an embedding."""
    chosen: list[Call] = []
    embeddings: list[Call] = []
    for call in calls:
        module = modules[call.module]
        if is_activation_or_pool(module) or isinstance(module, nn.RNNBase) or _is_block(call, modules):
            # A block that ends in its activation would be measured twice.
            if chosen and _ends_in(call, chosen[-1]):
                chosen.pop()
            chosen.append(call)
        elif (
            call.module
            and chosen
            and isinstance(modules[chosen[-1].module], FunctionalActivation)
            and _ends_in(call, chosen[-1])
        ):
            chosen[-1] = call  # The name of a module says more than that of a function inside it.
        elif EMBEDDING.search(call.module):
            embeddings.append(call)
    # A network with no activation that can be watched is read at its weighted layers.
    if all("Pool" in type(modules[call.module]).__name__ for call in chosen):
        chosen = [call for call in calls if call in chosen or isinstance(modules[call.module], LINEAR_LAYERS)]
    embeddings = [call for call in embeddings if not any(_have_same_output(call, other) for other in chosen)]
    return [call for call in calls if call in chosen or call in embeddings]


def _cells_and_graph_layers(calls: list[Call], modules: Modules) -> list[Call]:
    """Return the recurrent cells, and the graph convolutions if no activation can be watched."""
    has_activations = any(is_activation_or_pool(modules[call.module]) for call in calls)

    def is_wanted(module: nn.Module) -> bool:
        is_graph_layer = type(module).__name__.endswith("Conv") and has_weights(module)
        return isinstance(module, nn.RNNCellBase) or (is_graph_layer and not has_activations)

    return [call for call in calls if is_wanted(modules[call.module])]


def _spread_evenly(places: list[Place], most: int, keep: Place | None = None) -> list[Place]:
    """Return at most `most` of the places, with the first and `keep` among them."""
    if len(places) <= most:
        return places
    positions = [round(k * (len(places) - 1) / (most - 1)) for k in range(most)]
    if keep in places and (kept := places.index(keep)) not in positions:
        nearest = min(range(1, most), key=lambda k: abs(positions[k] - kept))
        positions[nearest] = kept
    return [places[position] for position in positions]


def _blocks(calls: list[Call], modules: Modules) -> list[Place]:
    blocks = [call for call in calls if _is_block(call, modules)]
    if len(blocks) > MAX_BLOCKS:
        # Drop the halves of blocks first. A stage changes the shape, so the blocks inside one are no halves.
        whole = list(filter(_keeps_shape, blocks))
        blocks = [call for call in blocks if not any(call.is_inside(other) for other in whole)]
    return _spread_evenly([call.output_place for call in blocks], MAX_BLOCKS)


def inner_places(trials: Trials, places: list[Place]) -> set[Place]:
    """Return those `places` that are no block themselves, and lie inside a block whose output is among them."""
    calls = {place: trials.trace.calls[place.call] for place in places}
    blocks = [call for place, call in calls.items() if place.side == "output" and _is_block(call, trials.modules)]
    return {place for place, call in calls.items() if call not in blocks and any(map(call.is_inside, blocks))}


def spread_to_features(trials: Trials, automatic: Selection, count: int) -> list[Place]:
    """Return about `count` layers at even steps of depth that end at the features. Blocks stand for their insides."""
    time_of, features = trials.trace.time_of, automatic.features
    entries = trials.value(features).lineage.entries
    places = sorted({*automatic.places, *automatic.extra_blocks}, key=time_of)
    inner = inner_places(trials, places)
    earlier = [p for p in places if time_of(p) < time_of(features) and trials.value(p).lineage.entries <= entries]
    # Of an activation and the pooling after it, the later one is the cheaper to read.
    by_depth = {trials.value(place).lineage.depth: place for place in earlier if place not in inner}
    depth = trials.value(features).lineage.depth
    chosen = [features]
    if features.side == "input" and depth in by_depth:  # The head may read one token, and the others know more.
        chosen.append(by_depth[depth])
    by_depth = {each: place for each, place in by_depth.items() if 0 < each < depth}
    for step in range(count - 1, 0, -1):
        if by_depth:
            chosen.append(by_depth.pop(min(by_depth, key=lambda each: abs(each - depth * step / count))))
    return chosen


def select_layers(trials: Trials, unwanted: Collection[Place], label_width: int) -> Selection:
    """Choose up to `MAX_LAYERS` layers of the network's body, a few others that the step trains, and the blocks."""
    path, modules = trials.path, trials.modules
    calls = [call for call in trials.calls_on_path if call.output is not None]
    calls = [call for call in calls if trials.is_data(call.output_place)] or calls
    calls = [call for call in calls if call.output_place not in unwanted] or calls
    layouts = {call: layout for call in calls if (layout := trials.rows(call.output_place).layout)}
    readable = list(layouts)
    body = [call for call in readable if call.top in path.body and layouts[call].kind == "axis"]

    places: list[Place] = []
    if in_body := _candidates(body, modules):
        of_body = find_features(trials, body, in_body, label_width)
        ordered = sorted({*(call.output_place for call in in_body), of_body}, key=trials.trace.time_of)
        places = _spread_evenly(ordered, MAX_LAYERS, keep=of_body)
    everywhere = _candidates(readable, modules) or readable[-1:]
    cells = _cells_and_graph_layers(readable, modules)
    others = [call.output_place for call in readable if call in cells or (call in everywhere and call not in body)]
    places += _spread_evenly(others, max(_MIN_OTHER_LAYERS, MAX_LAYERS - len(places)))

    main = [call for call in readable if call.top not in path.towers]
    features = find_features(trials, main, [call for call in everywhere if call in main] or everywhere, label_width)
    places = sorted({*places, features}, key=trials.trace.time_of)
    considered = _candidates(calls, modules)
    return Selection(
        places=places,
        extra_blocks=[place for place in _blocks(everywhere, modules) if place not in places],
        features=features,
        unreadable=[call.output_place for call in considered if call not in layouts],
        considered=len(considered),
    )
