"""Measurements that must wait, for the probe to be complete or for lazy modules to be built."""

from functools import partial
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from lightning_geom.callbacks.schedule import Moment
from lightning_geom.measurement.memory import weight_bytes
from lightning_geom.measurement.options import Options
from lightning_geom.probing.runtime import Runtime
from lightning_geom.probing.state.guard import unbuilt_modules
from lightning_geom.probing.state.weights import Weights, copy_weights

_MAX_BYTES = 2**30


def _keep_first_weights(weights: Weights, name: str, module: nn.Module, _: Any) -> None:
    for key, value in copy_weights(module, name).items():
        weights.setdefault(key, value)


class Backlog:
    """Copies of the weights in host memory: always the first, and later ones up to 1 GiB or a quarter of the limit."""

    def __init__(self) -> None:
        self.entries: list[tuple[Moment, Weights]] = []
        self._hooks: list[RemovableHandle] = []

    def add(self, moment: Moment, runtime: Runtime, options: Options) -> bool:
        """False if there was no room."""
        with runtime.ranks.together():
            options.check_memory(
                weight_bytes(runtime.model), "a `probe` that can be indexed, which spares a copy of the weights"
            )
        if self.entries:
            size = sum(tensor.nbytes for tensor in self.entries[0][1].values())
            if runtime.ranks.broadcast(
                size * (len(self.entries) + 1) > min(_MAX_BYTES, options.max_memory_gib * 2**30 / 4)
            ):
                return False
        with runtime.ranks.together():
            weights = runtime.copy_weights()
        self.entries.append((moment, weights))
        unbuilt = unbuilt_modules(runtime.model)
        for name, module in runtime.model.named_modules():
            if module in unbuilt:
                # It runs right after the hook that draws the weights.
                self._hooks.append(module.register_forward_pre_hook(partial(_keep_first_weights, weights, name)))
        return True

    def unhook(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def take(self) -> list[tuple[Moment, Weights]]:
        self.unhook()
        entries, self.entries = self.entries, []
        return entries
