"""Watching the torch functions of a pass, so that an activation without a module can be read like one that has one."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class Site(NamedTuple):
    """The `nth` call of a function once `module` has finished its call number `call`. Both count from 0.

    Before any module has finished, `module` is "".
    """

    module: str
    call: int
    function: str
    nth: int


class FunctionCall(NamedTuple):
    site: Site
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


class FunctionalActivation(nn.Module):
    """Stands for an activation that is written as a function. It is given the result, which sets off its hooks.

    Args:
        follows: By name, the module after which the `sites` are counted.
    """

    def __init__(self, follows: Mapping[str, nn.Module], sites: frozenset[Site]) -> None:
        super().__init__()
        self.follows = dict(follows)
        self.sites = sites

    def forward(self, result: Tensor) -> Tensor:
        return result


class FunctionalReLU(FunctionalActivation, nn.ReLU):
    """The same for a function that gives what `nn.ReLU` does, and so counts as one."""


class FunctionWatcher(TorchFunctionMode):
    """Shows `see` each call of a torch function, counted from the last of `modules` that has finished."""

    def __init__(self, modules: Mapping[str, nn.Module], see: Callable[[FunctionCall], None]) -> None:
        super().__init__()
        self._modules = modules
        self._see = see
        self._finished: Counter[str] = Counter()
        self._latest = ("", 0)
        self._counts: Counter[str] = Counter()
        self.is_paused = False  # While our own hooks run, which differ from pass to pass.

    def _after_module(self, name: str, *_: Any) -> None:
        self._latest = name, self._finished[name]
        self._finished[name] += 1
        self._counts.clear()

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            for name, module in self._modules.items():
                stack.enter_context(module.register_forward_hook(partial(self._after_module, name)))
            stack.enter_context(self)
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not self.is_paused and (name := getattr(func, "__name__", "")) != "__get__":
            self._counts[name] += 1
            self._see(FunctionCall(Site(*self._latest, name, self._counts[name] - 1), func, args, kwargs, result))
        return result
