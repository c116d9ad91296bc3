"""Finding the activations that have no module, by what they do to numbers and not by their names.

Each function that a hidden tensor goes through is applied to a ramp of test values as well. If the outcome is the same
bent curve for every entry, it is an activation: `F.relu(x)`, `x.clamp(min=0)` and `x * x.sigmoid()` alike.
"""

import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_geom.probing.reading.functions import FunctionalActivation, FunctionalReLU, FunctionCall, Site
from lightning_geom.probing.reading.names import ACTIVATION
from lightning_geom.runtime.state.screen import unjournaled

_ACTIVATION_OR_POOL = re.compile(r"[A-Z]e?LU|GLU|Swish|swish|Mish|Activation|Tanh|tanh|[Ss]igmoid|Pool(?!er)")
_NOT_ACTIVATIONS = (nn.MultiheadAttention, nn.Softmax, nn.LogSoftmax, nn.Softmin, nn.Softmax2d)
_VALUES = [number / 2 for number in range(-16, 17)]
# The ramp's second row has some values of its first, in another order. A softmax or a norm gives other results there.
_REPEATED = [number * number % len(_VALUES) for number in range(len(_VALUES))]


def is_activation_or_pool(module: nn.Module) -> bool:
    if isinstance(module, _NOT_ACTIVATIONS):
        return False
    from_torch = any(cls.__module__ == nn.modules.activation.__name__ for cls in type(module).__mro__)
    return from_torch or bool(_ACTIVATION_OR_POOL.search(type(module).__name__))


def _ramp() -> Tensor:
    return torch.tensor([_VALUES, [_VALUES[number] for number in _REPEATED]], dtype=torch.float32, device="cpu")


def _is_entry_by_entry(curve: Any) -> bool:
    if not isinstance(curve, Tensor) or curve.shape != (2, len(_VALUES)) or curve.is_complex():
        return False
    values = curve.cpu().float()
    return torch.allclose(values[0, _REPEATED], values[1], atol=1e-4, equal_nan=True)


def _is_activation(curve: Tensor) -> bool:
    """Return whether a curve is bent. The square in a norm is symmetric, and `exp` of a log-variance too steep."""
    x, y = _ramp()[0], curve[0].float()
    is_bent = y.diff(n=2).abs().max() > 2 * torch.finfo(curve.dtype).eps * y.abs().max() + 1e-4
    return bool(is_bent and (y.abs() <= 2 * x.abs() + 2).all() and not torch.allclose(y, y.flip(0)))


class Activation(NamedTuple):
    site: Site
    is_relu: bool


@dataclass(frozen=True, eq=False)
class _Step:
    """A tensor that is computed entry by entry from the hidden tensor number `origin`.

    Attributes:
        tensor: It is held so that no other gets its `id`.
        curve: What the same computation makes of the ramp.
        after: The activations that it is computed from.
    """

    tensor: Tensor
    origin: int
    curve: Tensor
    after: frozenset[Site] = frozenset()


class ActivationFinder:
    """Collects the last function of each activation in a pass.

    Args:
        is_hidden: Says whether a tensor holds the units of a layer.
    """

    def __init__(self, is_hidden: Callable[[Tensor], bool]) -> None:
        self._is_hidden = is_hidden
        self._steps: dict[int, _Step] = {}
        self._origins = 0
        self._last_module = ("", 0)
        self._found: dict[Site, Tensor] = {}
        self._kept: set[Site] = set()

    @property
    def activations(self) -> tuple[Activation, ...]:
        with unjournaled():
            relu = _ramp().relu()
            kept = [(site, curve) for site, curve in self._found.items() if site in self._kept]
            return tuple(Activation(site, torch.equal(curve.float(), relu)) for site, curve in kept)

    def keep_all(self) -> None:
        """Keep those so far, since weights follow them. The others may be part of a loss."""
        self._kept.update(self._found)

    def _inputs(self, given: Sequence[Tensor]) -> list[_Step] | None:
        """Return the step of each tensor, or None unless all come from one hidden tensor."""
        if id(given[0]) not in self._steps and all(each is given[0] for each in given) and self._is_hidden(given[0]):
            self._origins += 1
            with unjournaled():
                self._steps[id(given[0])] = _Step(given[0], self._origins, _ramp())
        steps = [self._steps[id(each)] for each in given if id(each) in self._steps]
        return steps if len(steps) == len(given) and len({step.origin for step in steps}) == 1 else None

    def _curve(self, call: FunctionCall) -> Tensor | None:
        """Return what a call makes of its arguments' curves, if it works entry by entry."""

        def on_ramp(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            return (
                self._steps[id(value)].curve.clone() if value.numel() > 1 else value.detach().cpu().reshape(()).clone()
            )

        if "empty" in getattr(call.function, "__name__", ""):
            return None  # Its result is what that memory last held, which may well be an activation's curve.
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                curve = call.function(*map(on_ramp, call.args), **{k: on_ramp(v) for k, v in call.kwargs.items()})
            except (RuntimeError, ValueError, TypeError, IndexError, AssertionError):
                # It needs the tensor's own shape, as no activation does.
                return None
        return curve.cpu() if _is_entry_by_entry(curve) else None

    def see(self, call: FunctionCall, is_in_network: bool) -> None:
        """Follow one call. An activation counts if it `is_in_network`, or once `keep_all` is called."""
        site, result = call.site, call.result
        if site[:2] != self._last_module:
            self._last_module = site[:2]
            self._steps = {}
        if not isinstance(result, Tensor) or result.is_nested:
            return
        given = [each for each in (*call.args, *call.kwargs.values()) if isinstance(each, Tensor) and each.numel() > 1]
        # An extension's kernel may not survive a tensor on the wrong device.
        is_torchs = not isinstance(call.function, torch._ops.OperatorBase | torch._ops.OpOverloadPacket)
        may_be_step = is_torchs and bool(given) and all(not x.is_nested and x.shape == result.shape for x in given)
        inputs = self._inputs(given) if may_be_step else None
        with unjournaled():
            if inputs is None or (curve := self._curve(call)) is None:
                self._steps.pop(id(result), None)  # It may have been changed in place.
                return
            after = frozenset().union(*(step.after for step in inputs))
            is_new = not any(curve.dtype == step.curve.dtype and curve.equal(step.curve) for step in inputs)
            if is_new and curve.is_floating_point() and _is_activation(curve):
                self._found = {each: found for each, found in self._found.items() if each not in after} | {site: curve}
                self._kept |= {site} if is_in_network else set()
                after = frozenset([site])
        self._steps[id(result)] = _Step(result, inputs[0].origin, curve, after)


def stand_ins(activations: Sequence[Activation], modules: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    """Return a module for the activations after each module, under a name such as `fc1.activation`."""
    by_module = defaultdict(list)
    for activation in activations:
        by_module[activation.site.module].append(activation)
    found: dict[str, nn.Module] = {}
    for module, own in by_module.items():
        name = f"{module}.{ACTIVATION}".lstrip(".")
        while name in modules:
            name += "_"
        kind = FunctionalReLU if all(each.is_relu for each in own) else FunctionalActivation
        found[name] = kind({module: modules[module]} if module else {}, frozenset(each.site for each in own))
    return found
