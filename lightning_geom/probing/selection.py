"""The automatic choice of layers."""

import re
from typing import Literal

from torch import nn

from lightning_geom.probing.names import has_weights
from lightning_geom.probing.tracing import Call

MAX_LAYERS = 16
Side = Literal["input", "output"]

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
    module = call.module
    weighted = any(has_weights(child) for child in module.children())
    if not call.module_name or isinstance(module, _CONTAINERS) or not weighted:
        return False
    if isinstance(module, nn.MultiheadAttention) or hasattr(module, "parametrizations"):
        return False
    stacked = isinstance(modules.get(call.module_name.rpartition(".")[0]), _CONTAINERS)
    keeps_shape = call.input is not None and call.output is not None and call.input.shape == call.output.shape
    return bool(_BLOCK.search(type(module).__name__)) or (stacked and keeps_shape)


def _same(a: Call, b: Call) -> bool:
    return a.output is not None and b.output is not None and a.output.fingerprint == b.output.fingerprint


def candidates(calls: list[Call], modules: dict[str, nn.Module]) -> list[Call]:
    """Activations, pooling layers, recurrent layers, blocks, and modules that are named as giving an embedding."""
    chosen: list[Call] = []
    embeddings: list[Call] = []
    for call in calls:
        if _is_activation_or_pool(call.module) or isinstance(call.module, nn.RNNBase) or _is_block(call, modules):
            # A block that ends in its activation would be measured twice.
            if chosen and chosen[-1].started > call.started and _same(chosen[-1], call):
                chosen.pop()
            chosen.append(call)
        elif _EMBEDDING.search(call.module_name):
            embeddings.append(call)
    # Functional activations have no module, so such a network is read at its weighted layers.
    if not any(isinstance(call.module, nn.RNNBase) or "Pool" not in type(call.module).__name__ for call in chosen):
        chosen = [call for call in calls if call in chosen or isinstance(call.module, _WEIGHTED)]
    embeddings = [call for call in embeddings if not any(_same(call, other) for other in chosen)]
    return [call for call in calls if call in chosen or call in embeddings] or calls[-1:]


def decoder_start(calls: list[Call]) -> int | None:
    """When a module called `decoder` starts, if one called `encoder` has finished by then."""
    ends = [call.finished for call in calls if re.search(r"(^|[._])enc$|encoder$", call.module_name)]
    starts = [call.started for call in calls if re.search(r"(^|[._])dec$|decoder$", call.module_name)]
    return min((start for start in starts if ends and start > min(ends)), default=None)


def head_features(calls: list[Call], chosen: list[Call]) -> tuple[Call, Side]:
    """Where to read the features that the last weighted layer gets; the last chosen layer if there is no head."""
    if (decoder := decoder_start(calls)) is not None:
        # An autoencoder's head is its whole decoder.
        if code := [call for call in chosen if call.finished < decoder]:
            return code[-1], "output"
    weighted = [call for call in calls if isinstance(call.module, _WEIGHTED)]
    if not weighted or (head := weighted[-1]).input is None:
        return chosen[-1], "output"
    if any(call.started < head.started and head.finished < call.finished for call in chosen):
        return chosen[-1], "output"
    for call in [*reversed(chosen), *reversed(calls)]:
        if call.finished < head.started and call.output and call.output.fingerprint == head.input.fingerprint:
            return call, "output"
    return (head, "input") if any(call.finished < head.started for call in calls) else (chosen[-1], "output")


def thin(count: int, keep: int) -> list[int]:
    """At most `MAX_LAYERS` of `count` positions, evenly spread, with the first and `keep` among them."""
    if count <= MAX_LAYERS:
        return list(range(count))
    positions = [round(k * (count - 1) / (MAX_LAYERS - 1)) for k in range(MAX_LAYERS)]
    if keep not in positions:
        positions[min(range(1, MAX_LAYERS), key=lambda k: abs(positions[k] - keep))] = keep
    return positions
