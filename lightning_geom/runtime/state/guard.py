"""Running a model in evaluation mode and leaving no trace of it."""

import signal
import sys
import threading
from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.modules.module import register_module_forward_pre_hook

from lightning_geom._errors import ProbeError
from lightning_geom.runtime.state.journal import Journal
from lightning_geom.runtime.state.randomness import kept_randomness
from lightning_geom.runtime.state.saved import Managed, SavedState

# Buffers and tensor attributes up to this size are copied outright: BatchNorm's writes are hidden from the journal,
# and a metric's state from inference mode cannot be written at all.
_COPIED_ELEMENTS = 1 << 20


def unbuilt_modules(model: nn.Module) -> list[nn.Module]:
    """Return the lazy modules that have no weights yet."""
    return [m for m in model.modules() if isinstance(m, LazyModuleMixin) and m.has_uninitialized_params()]


def _refuse_to_build(module: nn.Module, _: Any) -> None:
    raise ProbeError(
        f"A {type(module).__name__} has no weights yet, and building it here would change them. "
        "Run one batch through the model first."
    )


@contextmanager
def overridden(owner: Any, **attributes: Any) -> Iterator[None]:
    """Shadow attributes or methods on one instance, until leaving."""
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)


def is_copied(tensor: Any) -> bool:
    """Return whether `undisturbed` puts a copy in the place of this buffer or attribute."""
    return type(tensor) is Tensor and not tensor.requires_grad and tensor.numel() <= _COPIED_ELEMENTS


def _use_copies(stack: ExitStack, tensors: dict[str, Any], copies: dict[int, Tensor], skipped: Container[str]) -> None:
    for name, tensor in tensors.items():
        if name not in skipped and is_copied(tensor):
            if id(tensor) not in copies:
                copies[id(tensor)] = tensor.clone()
            stack.callback(tensors.__setitem__, name, tensor)
            tensors[name] = copies[id(tensor)]


def _set_evaluation_mode(stack: ExitStack, model: nn.Module, journal: Journal) -> None:
    modules = list(model.modules())
    for module in modules:
        # Not `train()`, which would unfreeze frozen layers.
        stack.callback(setattr, module, "training", module.training)
    with journal:
        if any(type(module).train is not nn.Module.train for module in modules):
            model.train()  # An override may drop here what it cached of earlier weights.
        model.eval()


def _bypass_autocast_cache(stack: ExitStack) -> None:
    """Inside the user's autocast block, neither read nor add to its cache of cast weights.

    The cache lasts as long as that block. It would give a pass the weights of before, and give training our casts.
    """
    torch.autocast_increment_nesting()
    if torch.autocast_decrement_nesting() == 0:
        return
    stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
    torch.set_autocast_cache_enabled(False)
    # A decorator on `forward`, as accelerate adds, turns it on again.
    stack.enter_context(register_module_forward_pre_hook(lambda *_: torch.set_autocast_cache_enabled(False)))


@contextmanager
def undisturbed(model: nn.Module, device: torch.device, managed: Managed) -> Iterator[None]:
    """Put the model in evaluation mode, and back as it was on leaving. `managed` is empty unless it is sharded."""
    with ExitStack() as stack:
        stack.enter_context(kept_randomness(device))
        # Tensors that a module caches in inference mode would crash the next backward pass.
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        _bypass_autocast_cache(stack)
        if "torch._dynamo" in sys.modules:
            # Compiled code skips new hooks, and compiling for the probe changes the kernels that training gets.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        # The attention fast path skips submodules and hands out nested tensors.
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)

        journal = stack.enter_context(SavedState(model.modules(), managed).restored())
        copies: dict[int, Tensor] = {}
        for module in model.modules():
            _use_copies(stack, module._buffers, copies, ())
            _use_copies(stack, vars(module), copies, managed.get(id(module), ()))
        if not managed:
            for parameter in model.parameters():
                stack.callback(setattr, parameter, "grad", parameter.grad)
                parameter.grad = None
        _set_evaluation_mode(stack, model, journal)
        for module in unbuilt_modules(model):
            stack.enter_context(module.register_forward_pre_hook(_refuse_to_build, prepend=True))
        yield


@contextmanager
def deferred_signals() -> Iterator[None]:
    """Run signal handlers only on leaving, since one may save a checkpoint, as SLURM's requeue does.

    Ctrl-C still acts at once.
    """
    if threading.current_thread() is not threading.main_thread():  # Only that one may set handlers.
        yield
        return
    received: list[int] = []

    def deliver() -> None:
        for number in received:
            signal.raise_signal(number)

    with ExitStack() as stack:
        stack.callback(deliver)
        for number in signal.valid_signals():
            handler = signal.getsignal(number)
            # Alarms end work that hangs, and a loader must hear at once that a worker has died.
            is_urgent = getattr(number, "name", "") in ("SIGALRM", "SIGCHLD") or handler is signal.default_int_handler
            if callable(handler) and not is_urgent:
                stack.callback(signal.signal, number, handler)
                signal.signal(number, lambda number, _: received.append(number))
        yield
