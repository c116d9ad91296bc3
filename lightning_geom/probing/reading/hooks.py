"""Watching the calls of modules in one pass, and finding the tensors in their arguments and results."""

import inspect
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache, partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from lightning_geom.probing.reading.functions import FunctionalActivation, FunctionCall, FunctionWatcher
from lightning_geom.runtime.batches import fields, is_mask_name
from lightning_geom.runtime.state.guard import overridden

Activation = Tensor | PackedSequence


class CallId(NamedTuple):
    """The `nth` call of a module in one pass, counted from 0."""

    module: str
    nth: int


class Place(NamedTuple):
    """Where a tensor can be read: at the main input or at the output of one call."""

    call: CallId
    side: Literal["input", "output"]


class StopPass(BaseException):
    """Leaves a pass early. It is not an `Exception`, so that the user's handlers let it through."""


@cache
def _signature(kind: Any) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(kind.forward).parameters.values())[1:]
    except (TypeError, ValueError, AttributeError):  # TorchScript has no Python signature.
        return [inspect.Parameter("input", inspect.Parameter.POSITIONAL_ONLY)]


def forward_parameters(module: nn.Module) -> list[inspect.Parameter]:
    """Return the parameters of the class's `forward`. Compiling and patching change only the instance's."""
    kind: Any = type(module)
    return _signature(kind)


def _named_arguments(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return a call's arguments by name, in the order of the signature."""
    names = [p.name for p in forward_parameters(module) if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    given = {names[k] if k < len(names) else f"argument {k}": value for k, value in enumerate(args)} | kwargs
    return {name: given[name] for name in [*names, *given] if name in given}


def _is_activation(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return (tensor.is_floating_point() or tensor.is_complex()) and is_dense and tensor.ndim > 0


def activations(output: Any, depth: int = 4) -> list[Activation]:
    """Return the float and complex tensors in a module's output, without scalars such as a loss."""
    if isinstance(output, PackedSequence):
        return [output]
    if isinstance(output, Tensor):
        return [output] if _is_activation(output) else []
    if depth == 0:
        return []
    return [found for part in fields(output).values() for found in activations(part, depth - 1)]


def main_input(arguments: dict[str, Any]) -> Tensor | None:
    """Return a call's first tensor argument that is not a mask, if it is an activation."""
    for name, value in arguments.items():
        if isinstance(value, Tensor) and not is_mask_name(name):
            return value if _is_activation(value) else None
    return None


def unpack(value: Activation) -> tuple[Tensor, Tensor | None]:
    """Return a plain tensor as it is, and a packed sequence as a padded, batch-first tensor with its mask."""
    if isinstance(value, Tensor):
        return value, None
    padded, lengths = pad_packed_sequence(value, batch_first=True)
    mask = torch.arange(padded.shape[1], device="cpu") < lengths[:, None]
    return padded, mask.to(padded.device)


class Watcher:
    """Calls `enter` and `leave` around each call of the given modules. Either may raise `StopPass`."""

    def __init__(self, modules: dict[str, nn.Module]) -> None:
        self.modules = modules
        self._counts: Counter[str] = Counter()
        self._running: dict[str, list[CallId]] = defaultdict(list)
        stand_ins = [module for module in modules.values() if isinstance(module, FunctionalActivation)]
        self._stand_ins = {site: module for module in stand_ins for site in module.sites}
        followed = {name: module for each in stand_ins for name, module in each.follows.items()}
        self._functions = FunctionWatcher(followed, self.after_function) if stand_ins else None

    def enter(self, call_id: CallId, arguments: dict[str, Any]) -> None: ...

    def leave(self, call_id: CallId, output: Any) -> None: ...

    def after_function(self, call: FunctionCall) -> None:
        if call.site in self._stand_ins:
            self._stand_ins[call.site](call.result)

    def _uncounted(self, hook: Callable[[CallId, Any], None], call_id: CallId, value: Any) -> None:
        """Run one of our hooks, whose torch functions are not those of the model."""
        if self._functions is None:
            return hook(call_id, value)
        with overridden(self._functions, is_paused=True):
            return hook(call_id, value)

    def _before(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        call_id = CallId(name, self._counts[name])
        self._counts[name] += 1
        self._running[name].append(call_id)
        self._uncounted(self.enter, call_id, _named_arguments(module, args, kwargs))

    def _after(self, name: str, _module: nn.Module, _args: Any, output: Any) -> None:
        self._uncounted(self.leave, self._running[name].pop(), output)

    def _root_forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run the model's `forward` between our hooks. Steps often call `self.forward(x)`, which skips hooks."""
        if self._running[""]:
            return forward(*args, **kwargs)
        self._before("", self.modules[""], args, kwargs)
        output = forward(*args, **kwargs)
        self._after("", self.modules[""], args, output)
        return output

    def watch(self, run: Callable[[], Any]) -> None:
        """Call `run` with the hooks in place, and remove them afterwards."""
        with ExitStack() as stack, suppress(StopPass):
            for name, module in self.modules.items():
                stack.enter_context(module.register_forward_pre_hook(partial(self._before, name), with_kwargs=True))
                stack.enter_context(module.register_forward_hook(partial(self._after, name)))
            if (root := self.modules.get("")) is not None:
                stack.enter_context(overridden(root, forward=partial(self._root_forward, root.forward)))
            if self._functions is not None:
                stack.enter_context(self._functions.watching())
            run()
