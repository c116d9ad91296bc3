"""Looking at each operation of a trial pass for the loss, for dropout, and for weights that nothing will train."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_geom._errors import attempt
from lightning_geom.probing.planning.comparisons import ComparisonFinder
from lightning_geom.probing.planning.flow import Flow
from lightning_geom.probing.planning.lineage import UNTRACED
from lightning_geom.probing.planning.trace import NOWHERE, Inspection
from lightning_geom.probing.reading.hooks import CallId
from lightning_geom.probing.reading.taps import Operation
from lightning_geom.runtime.state.tensors import operands, storage_of

# What a loss over pairs does to its N x N matrix, and a loss that broadcasts by mistake does not.
_ON_PAIRS = ("_log_softmax", "_softmax", "logsumexp", "min", "amin", "diagonal", "topk", "sort", "triu", "tril")
_MASKING = ("mul", "masked_fill", "where")


def _hidden_weights(path: str, value: Any, depth: int = 3) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors in a plain attribute, each with the path of the module or the attribute that holds it."""
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, nn.Module):
        yield from ((path, weight) for weight in value.parameters())
    elif depth and isinstance(value, list | tuple | dict) and len(value) <= 1024:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _hidden_weights(f"{path}[{key!r}]", item, depth - 1)


class Ownership:
    """Tells which weights are known to be trained.

    Args:
        optimised: All that the optimisers have, or None if they are not known.
    """

    def __init__(self, model: nn.Module, modules: Mapping[str, nn.Module], optimised: Sequence[Tensor] | None) -> None:
        self._modules = modules
        self._knows_optimisers = optimised is not None
        weights = [*model.parameters(), *model.buffers(), *(optimised or ())]
        # The storages are kept, since an `id` may be given out again.
        self._owned = {id(storage): storage for storage in map(storage_of, filter(_is_built, weights))}

    def is_owned(self, tensor: Tensor) -> bool:
        return id(storage_of(tensor)) in self._owned

    def name_if_unowned(self, weight: Tensor) -> str | None:
        """Return where the model keeps a weight that it does not register, or "" if nowhere."""
        if self.is_owned(weight):
            return None
        storage = storage_of(weight)
        for prefix, module in self._modules.items():
            for name, value in vars(module).items():
                for path, tensor in _hidden_weights(f"{prefix}.{name}".lstrip("."), value):
                    if _is_built(tensor) and storage_of(tensor) is storage:
                        return path
        # Any other code may hold it, and so may an optimiser that we cannot see.
        return "" if self._knows_optimisers else None


def _is_built(weight: Tensor) -> bool:
    return not nn.parameter.is_lazy(weight)


def _is_dropout_mask(mask: Tensor, hidden: Tensor, channels_first: bool) -> bool:
    """Return whether `mask` switches single units off. Masks of whole tokens or samples are meant as they are."""
    axis = 1 - hidden.ndim if channels_first and hidden.ndim > 2 else -1
    if mask.ndim < -axis or mask.shape[axis] == 1:
        return False
    values = mask.float()
    is_zero = values == 0
    return bool(is_zero.any() & (is_zero | (values == values.amax())).all())


class Inspector:
    """Fills an `Inspection` from the operations that a `Flow` sees.

    Args:
        ownership: None if it cannot be told, as in a sharded model.

    Attributes:
        notices_dropout: Off while the step itself has turned training mode on.
    """

    def __init__(self, flow: Flow, ownership: Ownership | None) -> None:
        self.found = Inspection()
        self.notices_dropout = True
        self._flow = flow
        self._ownership = ownership
        self._finder = ComparisonFinder(flow.lineage)
        self._last_call: CallId | None = None
        self._counts: Counter[str] = Counter()

    def after_call(self, call_id: CallId) -> None:
        self._last_call = call_id
        self._counts.clear()

    def _is_hidden(self, tensor: Tensor) -> bool:
        lineage = self._flow.lineage(tensor)
        return bool(lineage.fields and (lineage.depth or lineage.modules))

    def _is_random(self, tensor: Tensor) -> bool:
        """Return whether a tensor holds draws. Of all that neither data nor modules touch, only those leave a trail."""
        lineage = self._flow.lineage(tensor)
        return lineage is not UNTRACED and not (lineage.fields or lineage.modules or lineage.entries)

    def _is_dropout(self, name: str, args: tuple[Any, ...], inputs: list[Tensor]) -> bool:
        if name == "native_dropout":
            return bool(args[2] and args[1] > 0) and self._is_hidden(args[0])
        if name.startswith("_scaled_dot_product"):  # The only float among the arguments is the dropout's probability.
            return any(isinstance(arg, float) and arg > 0 for arg in args) and self._is_hidden(args[0])
        if name not in _MASKING:
            return False
        masks = [tensor for tensor in inputs if self._is_random(tensor)]
        hidden = next(filter(self._is_hidden, inputs), None)
        return hidden is not None and any(
            _is_dropout_mask(mask, hidden, self._flow.lineage(hidden).channels_first) for mask in masks
        )

    def _is_weight(self, tensor: Tensor) -> bool:
        return isinstance(tensor, nn.Parameter) or (self._ownership is not None and self._ownership.is_owned(tensor))

    def _note_unowned(self, inputs: list[Tensor]) -> None:
        if self._ownership is None or self._flow.stops_gradients or torch.is_grad_enabled():
            return
        for tensor in inputs:
            is_weight = tensor.requires_grad and tensor.ndim > 1 and tensor.is_leaf and not tensor._is_view()
            if is_weight and not self._flow.lineage(tensor).fields:
                if (name := self._ownership.name_if_unowned(tensor)) is not None:
                    self.found.unowned.setdefault(name or NOWHERE, tuple(tensor.shape))

    def _inspect(self, name: str, args: tuple[Any, ...], results: list[Tensor], nth: int) -> None:
        inputs = list(operands(args))
        if any(tensor.layout != torch.strided or tensor.is_nested for tensor in inputs):
            return
        self._note_unowned(inputs)
        self.found.fits_weights |= any(self._is_weight(x) and self._flow.lineage(x).fields for x in inputs)
        if self._last_call is None:
            return
        if name in _ON_PAIRS:
            self.found.pair_shapes.add(tuple(inputs[0].shape))
        if self.notices_dropout and self.found.dropout_after is None and self._is_dropout(name, args, inputs):
            self.found.dropout_after = self._last_call
        if (comparison := self._finder.see(Operation(self._last_call, name, nth), args, results)) is not None:
            self.found.comparisons.append(comparison)

    def see(self, name: str, args: tuple[Any, ...], results: list[Tensor]) -> None:
        self._counts[name] += 1
        with attempt(self._note_failure):  # An unusual kind of tensor must not cost the measurement.
            self._inspect(name, args, results, self._counts[name] - 1)

    def _note_failure(self, text: str) -> None:
        self.found.failure = self.found.failure or text
