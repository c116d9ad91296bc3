"""Reading one batch: hooks hand on each tapped tensor as it passes, with the samples first and with its mask."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from lightning_geom._errors import ProbeError
from lightning_geom.probing.layers.hooks import (
    Activation,
    Place,
    Site,
    StopPass,
    Watcher,
    activations,
    main_input,
    unpack,
)
from lightning_geom.probing.layers.masks import Mask, MaskFn, read_mask_fn
from lightning_geom.probing.layers.taps import Tap
from lightning_geom.probing.runtime import Caller
from lightning_geom.probing.samples.batches import tensors

Take = Callable[[Tap, Tensor, Tensor | None], None]


class Reader(Watcher):
    """Hands each tap's tensor and mask to `take`, and ends the pass once it has them all."""

    def __init__(self, modules: dict[str, nn.Module], taps: Sequence[Tap], count: int, take: Take) -> None:
        sites = [tap.place.site for tap in taps] + [tap.mask.site for tap in taps if tap.mask and tap.mask.site]
        super().__init__({site.module: modules[site.module] for site in sites})
        self._taps, self._count, self._hand_on = taps, count, take
        self._at: dict[Place, list[Tap]] = defaultdict(list)
        for tap in taps:
            self._at[tap.place].append(tap)
        self.masks: dict[Mask, Tensor] = {}
        self._wanted_masks = {tap.mask for tap in taps if tap.mask is not None}
        self._fields: list[Tensor] = []
        self._waiting: list[tuple[Tap, Tensor]] = []
        self._unseen = {tap.name for tap in taps}
        self._stops_on_entering = False

    def arranged(self, tap: Tap, tensor: Tensor) -> None:
        """Sees each tapped tensor, with the samples first and then any padded positions."""

    def _take(self, tap: Tap, activation: Activation) -> None:
        self._unseen.remove(tap.name)
        tensor, mask = unpack(activation)
        if mask is None:
            tensor, mask = tap.layout.arrange(tensor, self._count, self._fields)
        if tap.mask is not None and tap.mask.per_sample > 1:
            tensor = tensor.flatten(0, 1)
        tensor = tensor.detach() if tensor.requires_grad else tensor
        tensor = tensor if tap.token_axis is None else tensor.movedim(tap.token_axis, 1)
        self.arranged(tap, tensor)
        if tap.mask is None:
            self._deliver(tap, tensor, mask)
        else:
            self._deliver_when_masked(tap, tensor if tap.mask in self.masks else tensor.clone())

    def _deliver_when_masked(self, tap: Tap, tensor: Tensor) -> None:
        if tap.mask in self.masks:
            self._deliver(tap, tensor, self.masks[tap.mask])
        else:
            self._waiting.append((tap, tensor))  # A later module is given the mask.

    def _deliver(self, tap: Tap, tensor: Tensor, mask: Tensor | None) -> None:
        if mask is not None:
            mask = nn.functional.pad(mask.to(tensor.device), (0, tensor.shape[1] - mask.shape[1]))
        self._hand_on(tap, tensor, mask)

    def enter(self, site: Site, arguments: dict[str, Any]) -> None:
        for mask in self._wanted_masks:
            if mask.site == site and (source := arguments.get(str(mask.key))) is not None:
                self.masks[mask] = mask.read(source, self._count, self._fields)
        waiting, self._waiting = self._waiting, []
        for tap, tensor in waiting:
            self._deliver_when_masked(tap, tensor)
        for tap in self._at[Place(site, "input")]:
            if (given := main_input(arguments)) is not None:
                self._take(tap, given)
        if self._stops_on_entering:
            self._stop_if_done()

    def _stop_if_done(self) -> None:
        if not self._unseen and not self._waiting:
            raise StopPass

    def leave(self, site: Site, output: Any) -> None:
        for tap in self._at[Place(site, "output")]:
            if tap.index < len(found := activations(output)):
                self._take(tap, found[tap.index])
        self._stop_if_done()

    def read(self, caller: Caller, mask_fn: MaskFn | None, batch: Any, is_sharded: bool = True) -> None:
        """A sharded unit that has been entered must also be left."""
        self._fields, self._stops_on_entering = tensors(batch), not is_sharded
        for mask in self._wanted_masks:
            if mask.site is None:
                source = self._fields[mask.key] if isinstance(mask.key, int) else None
                if source is None and mask_fn is not None:
                    source = read_mask_fn(mask_fn, batch, self._count)
                assert source is not None
                self.masks[mask] = mask.read(source, self._count, self._fields)
        self.watch(lambda: caller.run(batch))
        for tap, tensor in self._waiting:  # A batch without padding may come without a mask.
            self._deliver(tap, tensor, tensor.new_ones(tensor.shape[:2]).bool())
        if self._unseen:
            names = ", ".join(tap.name for tap in self._taps if tap.name in self._unseen)
            raise ProbeError(f"{names} did not run on every batch. Choose `layers` that always run.")
