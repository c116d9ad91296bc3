"""Waiting for a CUDA or MPS device, timing work on it, and asking about its memory."""

import gc
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def _is_started(device: torch.device) -> bool:
    """Return whether this process has work on `device`. Any other call would create a context on it."""
    if device.type == "cuda":
        return torch.cuda.is_initialized()
    return device.type == "mps" and torch.backends.mps.is_available()


def synchronize(device: torch.device) -> None:
    """Wait until the kernels that are queued on `device` have run."""
    if not _is_started(device):
        return
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    else:
        torch.mps.synchronize()


def free_bytes(device: torch.device) -> float:
    """Return how much this process can still allocate on `device`. For a CPU it is infinite."""
    if not _is_started(device):
        return math.inf
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    # What training has used and freed stays in torch's cache, where the driver counts it as taken.
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def release_memory(device: torch.device) -> None:
    """Free unreachable tensors, and give torch's cached blocks back to the driver."""
    gc.collect()
    if _is_started(device):
        torch.get_device_module(device).empty_cache()


class Clock:
    """Adds up the time that measuring takes.

    Attributes:
        seconds: That time.
        set_up: The part of it that went into work that is done only once.
    """

    def __init__(self, device: torch.device | None = None) -> None:
        self._device = device or torch.device("cpu")
        self._made = time.perf_counter()
        self.seconds = 0.0
        self.set_up = 0.0

    @contextmanager
    def running(self, once: bool = False) -> Iterator[None]:
        """Count the time inside. With `once`, it counts as set-up too."""
        synchronize(self._device)  # Kernels that training has queued are not ours to pay for.
        began = time.perf_counter()
        try:
            yield
        finally:
            taken = time.perf_counter() - began
            self.seconds += taken
            if once:
                self.set_up += taken

    @property
    def elapsed(self) -> float:
        """All the time since the clock was made."""
        return time.perf_counter() - self._made

    @property
    def fraction(self) -> float:
        return self.seconds / elapsed if (elapsed := self.elapsed) else math.nan
