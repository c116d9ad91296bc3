"""Keeping harmless torch calls away from the `Journal`, which would send each of their operations through Python."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from lightning_geom.runtime.state.journal import Journal, has_listener

# These write to no argument, unless they are asked to by `inplace` or `out`, and have no kernel that asserts.
_PURE = """
    linear conv1d conv2d conv3d conv_transpose2d matmul __matmul__ bmm mm einsum scaled_dot_product_attention
    batch_norm layer_norm group_norm rms_norm dropout softmax log_softmax
    relu relu6 leaky_relu gelu silu elu hardswish hardtanh sigmoid tanh exp sqrt rsqrt pow __pow__ neg sin cos
    add __add__ __radd__ sub __sub__ __rsub__ mul __mul__ __rmul__ div __truediv__ mean sum
    max_pool2d avg_pool2d adaptive_avg_pool2d cat stack split chunk unbind pad
    view reshape flatten unflatten transpose permute contiguous squeeze unsqueeze expand to float
    size dim numel __len__ is_floating_point is_complex
"""
# These write to their first argument alone.
_IN_PLACE = "relu_ add_ __iadd__ mul_ __imul__"

_own_work = threading.local()


def _functions(names: str) -> frozenset[Callable[..., Any]]:
    owners = (torch, functional, Tensor, torch._C.TensorBase)
    found = (getattr(owner, name, None) for owner in owners for name in names.split())
    return frozenset(filter(callable, found))


_PURE_FUNCTIONS = _functions(_PURE)
_IN_PLACE_FUNCTIONS = _functions(_IN_PLACE)


@contextmanager
def unjournaled() -> Iterator[None]:
    """Run our own operations inside a pass at full speed. They write to nothing of the user's."""
    before = getattr(_own_work, "is_running", False)
    _own_work.is_running = True
    try:
        with _disable_current_modes():
            yield
    finally:
        _own_work.is_running = before


class Screen(TorchFunctionMode):
    """Runs the common calls that are known to be harmless directly, and all others under the journal.

    It cannot see operations that C++ code starts, as TorchScript does. So in a first batch the journal stays active
    throughout, and the screen only counts what it would have missed.
    """

    def __init__(self, journal: Journal, is_first_batch: bool) -> None:
        super().__init__()
        self._journal = journal
        self._is_first_batch = is_first_batch
        self._seen_operations = 0

    @property
    def has_seen_everything(self) -> bool:
        return self._seen_operations == self._journal.operations

    def _is_harmless(self, func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        if func in _IN_PLACE_FUNCTIONS or (kwargs.get("inplace") and func in _PURE_FUNCTIONS):
            return bool(args) and not self._journal.watches(args[0])
        if func in _PURE_FUNCTIONS:
            return "out" not in kwargs
        return getattr(func, "__name__", "") == "__get__" or getattr(_own_work, "is_running", False)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_first_batch:
            before = self._journal.operations
            try:
                return func(*args, **kwargs)
            finally:
                self._seen_operations += self._journal.operations - before
        if self._is_harmless(func, args, kwargs) and not has_listener():
            return func(*args, **kwargs)
        with self._journal:
            return func(*args, **kwargs)


class Watching:
    """Decides, batch by batch, whether the screen may stand in for the journal."""

    def __init__(self, may_screen: bool) -> None:
        self._is_screen_enough: bool | None = None if may_screen else False  # None until the first batch has run.

    @contextmanager
    def batch(self, journal: Journal) -> Iterator[None]:
        if self._is_screen_enough is None:
            with journal, Screen(journal, is_first_batch=True) as screen:
                yield
            self._is_screen_enough = screen.has_seen_everything
        else:
            with Screen(journal, is_first_batch=False) if self._is_screen_enough else journal:
                yield
