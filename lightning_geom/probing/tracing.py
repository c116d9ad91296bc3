"""One watched pass through a model: which modules run, in which order, on which shapes."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from lightning_geom.probing.batches import fields, is_mask_name, primary
from lightning_geom.probing.calling import Caller
from lightning_geom.probing.masks import batch_masks, find_masks, named_arguments, unpack
from lightning_geom.probing.names import call_name, has_weights, layer_modules

# A mask's kind, and the layer whose first call receives it (None for the batch).
MaskOrigin = tuple[str, str | None]


def main_output(output: Any) -> Tensor | PackedSequence | None:
    """The first float tensor in an output that is no scalar, such as a loss."""
    if isinstance(output, PackedSequence):
        return output
    if isinstance(output, Tensor):
        return output if output.ndim and output.is_floating_point() and not output.is_nested else None
    return next((found for part in fields(output).values() if (found := main_output(part)) is not None), None)


def main_input(arguments: dict[str, Any]) -> Tensor | None:
    found = (value for name, value in arguments.items() if isinstance(value, Tensor) and not is_mask_name(name))
    first = next(found, None)
    return first if first is not None and first.ndim and first.is_floating_point() else None


@dataclass(frozen=True)
class Sighting:
    """A tensor that was seen. Equal fingerprints mean the same values, however they were reshaped."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    fingerprint: tuple[float, ...]
    packed: bool

    @classmethod
    def of(cls, value: Tensor | PackedSequence | None) -> "Sighting | None":
        if value is None:
            return None
        tensor = unpack(value)[0] if isinstance(value, PackedSequence) else value
        if tensor.numel() == 0 or tensor.layout != torch.strided:
            return None
        extremes = torch.stack(tensor.aminmax()).nan_to_num().tolist()
        fingerprint = (tensor.numel(), int(tensor.count_nonzero()), *extremes)
        return cls(tuple(tensor.shape), tensor.dtype, fingerprint, tensor is not value)


@dataclass(eq=False)
class Call:
    module_name: str
    nth: int
    module: nn.Module
    started: int
    input: Sighting | None
    finished: int = -1
    output: Sighting | None = None

    @property
    def name(self) -> str:
        return call_name(self.module_name, self.nth)


@dataclass
class Trace:
    count: int
    calls: dict[str, Call] = field(default_factory=dict)
    masks: dict[MaskOrigin, tuple[int, ...]] = field(default_factory=dict)
    model_inputs: set[int] = field(default_factory=set)


def trace(model: nn.Module, caller: Caller, batch: Any, count: int) -> Trace:
    """Calls come in the order in which they finish."""
    found = Trace(count, masks={(kind, None): tuple(mask.shape) for kind, mask in batch_masks(batch).items()})
    # In `(x, y)`, a model may well be given the labels. In a longer tuple, what it is given are features.
    parts = fields(primary(batch))
    positions = {id(value): key for key, value in parts.items() if isinstance(key, int) and len(parts) > 2}
    seen: Counter[str] = Counter()
    running: list[Call] = []
    clock = 0
    listening = False

    def listen() -> None:
        nonlocal listening
        listening = True

    def enter(name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        nonlocal clock
        if listening:
            clock += 1
            arguments = named_arguments(module, args, kwargs)
            running.append(Call(name, seen[name], module, clock, Sighting.of(main_input(arguments))))
            if not seen[name]:
                found.masks |= {(kind, name): tuple(m.shape) for kind, m in find_masks(arguments, module).items()}
            seen[name] += 1
            if has_weights(module):
                found.model_inputs |= {positions[id(value)] for value in arguments.values() if id(value) in positions}

    def leave(_module: nn.Module, _args: Any, output: Any) -> None:
        nonlocal clock
        if running:
            clock += 1
            call = running.pop()
            call.finished, call.output = clock, Sighting.of(main_output(output))
            found.calls[call.name] = call

    with ExitStack() as stack:
        for name, module in layer_modules(model).items():
            stack.enter_context(module.register_forward_pre_hook(partial(enter, name), with_kwargs=True))
            stack.enter_context(module.register_forward_hook(leave))
        caller.run(batch, listen)
    return found
