"""Running a user's code without moving any random generator that training reads."""

import inspect
import random
import types
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch

from lightning_geom.functional._arithmetic import seeded

GENERATORS = (torch.Generator, np.random.RandomState, np.random.Generator, random.Random)
_SEARCH_DEPTH = 6
_SEARCH_WIDTH = 256


def _cuda_generator(device: torch.device) -> Any:
    """Return a device's generator. Only swap its state: setting it makes cuDNN reseed the dropout of an LSTM."""
    return torch.cuda.default_generators[torch.cuda.current_device() if device.index is None else device.index]


def keep_generator(stack: ExitStack, value: Any) -> bool:
    """Have `stack` restore `value` if it is a random generator, and return whether it is."""
    if isinstance(value, torch.Generator | np.random.RandomState):
        stack.callback(value.set_state, value.get_state())  # type: ignore[arg-type]
    elif isinstance(value, np.random.Generator):
        stack.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        stack.callback(value.setstate, value.getstate())
    else:
        return False
    return True


def _keep_own_generators(stack: ExitStack, owners: list[Any]) -> None:
    seen: set[int] = set()
    for _ in range(_SEARCH_DEPTH):
        inner: list[Any] = []
        for owner in owners:
            if id(owner) in seen or isinstance(owner, type | types.ModuleType) or keep_generator(stack, owner):
                continue
            seen.add(id(owner))
            if isinstance(owner, list | tuple | dict):
                if len(owner) <= _SEARCH_WIDTH:
                    inner += owner.values() if isinstance(owner, dict) else owner
            elif isinstance(owner, types.MethodType):
                inner.append(owner.__self__)
            elif isinstance(owner, partial):
                inner += [owner.func, *owner.args, *owner.keywords.values()]
            elif isinstance(owner, types.FunctionType):
                with suppress(ValueError):  # A variable of the closure has no value yet.
                    found = inspect.getclosurevars(owner)
                    inner += [*found.nonlocals.values(), *found.globals.values()]
            else:
                inner += getattr(owner, "__dict__", {}).values()
        owners = inner


def _keep_device_generators(stack: ExitStack, device: torch.device) -> None:
    """Have `stack` restore the generators of all devices, since `torch.manual_seed` seeds every one."""
    for generator in torch.cuda.default_generators:
        stack.callback(generator.graphsafe_set_state, generator.graphsafe_get_state())
        generator.graphsafe_set_state(generator.clone_state())
    # Until CUDA has started, a seed waits here.
    queued = vars(torch.cuda._lazy_seed_tracker)
    stack.callback(queued.update, dict(queued))
    if device.type == "mps" or torch.backends.mps.is_available():
        stack.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
    if torch.xpu.is_initialized():
        stack.callback(torch.xpu.set_rng_state_all, torch.xpu.get_rng_state_all())


@contextmanager
def kept_randomness(device: torch.device, *owners: Any) -> Iterator[None]:
    """Restore the global generators, and those that `owners` hold, also after an exception."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        keep_generator(stack, torch.default_generator)
        _keep_device_generators(stack, device)
        _keep_own_generators(stack, list(owners))
        yield


def reseed(device: torch.device, *key: object) -> None:
    """Make the global generators depend on `key` alone. Use inside `kept_randomness`."""
    seed = seeded(*key).initial_seed()
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        generator = _cuda_generator(device)
        generator.graphsafe_set_state(torch.Generator(generator.device).manual_seed(seed))
    elif device.type == "mps":
        torch.mps.manual_seed(seed)
