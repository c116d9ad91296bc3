"""Running a model in evaluation mode and leaving no trace of it."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy

from lightning_geom._errors import ProbeError
from lightning_geom.probing.randomness import keep_generator, kept_randomness

# Plain tensor attributes up to this size are copied, which covers counters and metric states.
_COPIED_ELEMENTS = 1 << 20


def unbuilt_modules(model: nn.Module) -> list[nn.Module]:
    return [m for m in model.modules() if isinstance(m, LazyModuleMixin) and m.has_uninitialized_params()]


def _refuse_to_build(module: nn.Module, _: Any) -> None:
    raise ProbeError(
        f"A {type(module).__name__} has no weights yet, and building it here would change them. "
        "Run one batch through the model first."
    )


def _refill(container: Any, contents: Any) -> None:
    if isinstance(container, list):
        container[:] = contents
    else:
        container.clear()
        container.update(contents)


def _keep_attributes(stack: ExitStack, module: nn.Module) -> None:
    attributes = vars(module)
    stack.callback(_refill, attributes, dict(attributes))
    for name, value in attributes.items():
        if type(value) is list or (type(value) is dict and "hooks" not in name):
            stack.callback(_refill, value, value.copy())
        elif type(value) is Tensor and not value.requires_grad and value.numel() <= _COPIED_ELEMENTS:
            attributes[name] = value.clone()


@contextmanager
def overridden(owner: Any, **attributes: Any) -> Iterator[None]:
    """Shadow methods on one instance for a while."""
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)


@contextmanager
def undisturbed(model: nn.Module, device: torch.device, sharded: bool = False) -> Iterator[None]:
    """Inside, the model is in evaluation mode and works on copies of its buffers.

    Attributes of a sharded model are left alone, because FSDP keeps its own bookkeeping in them.
    """
    with ExitStack() as stack:
        stack.enter_context(kept_randomness(device))
        # Tensors that a module caches in inference mode would crash the next backward pass.
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        if "torch._dynamo" in sys.modules:
            # Compiled code skips new hooks, and compiling for the probe changes the kernels that training gets.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        # The attention fast path skips submodules and hands out nested tensors.
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)

        copies: dict[int, Tensor] = {}
        for module in model.modules():
            if not sharded:
                _keep_attributes(stack, module)
            for value in vars(module).values():
                keep_generator(stack, value)
            # Not `eval()` and `train()`: they would unfreeze frozen layers and run the user's overrides.
            stack.callback(setattr, module, "training", module.training)
            module.training = False
            for name, buffer in list(module._buffers.items()):
                if buffer is not None and not is_lazy(buffer):
                    stack.callback(module._buffers.__setitem__, name, buffer)
                    module._buffers[name] = copies.setdefault(id(buffer), buffer.detach().clone())
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None and not sharded:
                # A lookup rescales these weights in place.
                stack.callback(setattr, module.weight, "data", module.weight.data)
                module.weight.data = module.weight.data.clone()
        for module in unbuilt_modules(model):
            stack.enter_context(module.register_forward_pre_hook(_refuse_to_build, prepend=True))
        if hasattr(model, "log_dict"):
            stack.enter_context(overridden(model, log=lambda *_, **__: None))
        yield
