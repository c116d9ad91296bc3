"""Running one batch with hooks that hand on each layer's tensor, with the samples first and with its mask."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

from torch import Tensor, nn

from lightning_geom._errors import OtherCalls, describe, is_out_of_memory
from lightning_geom.probing.reading.hooks import (
    Activation,
    CallId,
    Place,
    StopPass,
    Watcher,
    activations,
    main_input,
    unpack,
)
from lightning_geom.probing.reading.layer_spec import LayerSpec
from lightning_geom.probing.reading.masks import Mask, MaskFn, read_mask_fn
from lightning_geom.probing.reading.output import OutputReader
from lightning_geom.probing.reading.taps import Tap
from lightning_geom.runtime.batches import tensors
from lightning_geom.runtime.passes import Caller

Receiver = Callable[[LayerSpec, Tensor, Tensor | None], None]


class BatchReader(Watcher):
    """Gives each layer's tensor and mask to `receive`, and ends the pass once it has them all.

    With `output`, the pass goes on to the model's output.

    Attributes:
        masks: The masks that have been read so far.
    """

    def __init__(
        self,
        modules: dict[str, nn.Module],
        layers: Sequence[LayerSpec],
        count: int,
        receive: Receiver,
        output: OutputReader | None = None,
    ) -> None:
        self._wanted_masks = {layer.mask for layer in layers if layer.mask is not None}
        calls = [layer.place.call for layer in layers] + [mask.call for mask in self._wanted_masks if mask.call]
        self._output = output
        self._tap = None
        if output is not None:
            self._tap = Tap(output.spec.source, output.receive, self._has_all_layers)
            calls.append(output.spec.source.after)
        super().__init__({call.module: modules[call.module] for call in calls})
        self.count = count
        self.masks: dict[Mask, Tensor] = {}
        self._receive = receive
        self._layers_at: dict[Place, list[LayerSpec]] = defaultdict(list)
        for layer in layers:
            self._layers_at[layer.place].append(layer)
        self._unseen = dict.fromkeys(layer.name for layer in layers)
        self._fields: list[Tensor] = []
        self._waiting_for_mask: list[tuple[LayerSpec, Tensor]] = []
        self._may_stop_on_entering = False

    def inspect(self, layer: LayerSpec, tensor: Tensor) -> None:
        """Let a subclass change a layer's tensor in place. The samples come first, and then any padded positions."""

    def _read_layer(self, layer: LayerSpec, activation: Activation) -> None:
        del self._unseen[layer.name]
        tensor, mask = unpack(activation)
        if mask is None:
            if not layer.layout.fits(tensor.shape, self.count):
                raise OtherCalls(
                    f"{layer.name} got a tensor of shape {tuple(tensor.shape)} for {self.count} samples. Pass a "
                    "`forward_fn` that calls the network in the same way on every batch."
                )
            tensor, mask = layer.layout.arrange(tensor, self.count, self._fields)
        if layer.sequences_per_sample > 1:
            tensor = tensor.flatten(0, 1)
        if tensor.requires_grad:
            tensor = tensor.detach()
        if layer.token_axis is not None:
            tensor = tensor.movedim(layer.token_axis, 1)
        self.inspect(layer, tensor)
        if layer.mask is None:
            self._deliver(layer, tensor, mask)
        elif layer.mask in self.masks:
            self._deliver(layer, tensor, self.masks[layer.mask])
        else:  # A later module is given the mask, and may work in place before then.
            self._waiting_for_mask.append((layer, tensor.clone()))

    def _deliver(self, layer: LayerSpec, tensor: Tensor, mask: Tensor | None) -> None:
        if mask is not None:
            mask = nn.functional.pad(mask.to(tensor.device), (0, tensor.shape[1] - mask.shape[1]))
        self._receive(layer, tensor, mask)

    def _has_all_layers(self) -> bool:
        return not self._unseen and not self._waiting_for_mask

    def _stop_if_done(self) -> None:
        if self._has_all_layers() and (self._tap is None or self._tap.is_done):
            raise StopPass

    def enter(self, call_id: CallId, arguments: dict[str, Any]) -> None:
        for mask in self._wanted_masks:
            if mask.call == call_id and (source := arguments.get(str(mask.key))) is not None:
                self.masks[mask] = mask.read(source, self.count, self._fields)
        still_waiting = []
        for layer, tensor in self._waiting_for_mask:
            if layer.mask in self.masks:
                self._deliver(layer, tensor, self.masks[layer.mask])
            else:
                still_waiting.append((layer, tensor))
        self._waiting_for_mask = still_waiting
        for layer in self._layers_at[Place(call_id, "input")]:
            if (given := main_input(arguments)) is not None:
                self._read_layer(layer, given)
        if self._may_stop_on_entering:
            self._stop_if_done()

    def leave(self, call_id: CallId, output: Any) -> None:
        for layer in self._layers_at[Place(call_id, "output")]:
            if layer.index < len(found := activations(output)):
                self._read_layer(layer, found[layer.index])
        if self._tap is not None:
            self._tap.after_call(call_id, output)
        self._stop_if_done()

    def _read_masks_of_batch(self, mask_fn: MaskFn | None, batch: Any) -> None:
        for mask in self._wanted_masks:
            if mask.call is not None:
                continue
            if isinstance(mask.key, int):
                source = self._fields[mask.key]
            else:
                assert mask_fn is not None
                source = read_mask_fn(mask_fn, batch, self.count)
            self.masks[mask] = mask.read(source, self.count, self._fields)

    def read(self, caller: Caller, mask_fn: MaskFn | None, batch: Any, is_sharded: bool = True) -> None:
        """Run `caller` on `batch`, up to the last of the layers."""
        self._fields = tensors(batch)
        self._may_stop_on_entering = not is_sharded  # A sharded unit that has been entered must also be left.
        self._read_masks_of_batch(mask_fn, batch)
        try:
            with self._tap or nullcontext():
                self.watch(lambda: caller.run(batch))
        except Exception as error:
            if self._output is None or not self._has_all_layers() or is_sharded or is_out_of_memory(error):
                raise
            self._output.fail(f"the pass failed after the last layer ({describe(error).splitlines()[0]})")
        for layer, tensor in self._waiting_for_mask:  # A batch without padding may come without a mask.
            self._deliver(layer, tensor, tensor.new_ones(tensor.shape[:2]).bool())
        if self._unseen:
            raise OtherCalls(f"{', '.join(self._unseen)} did not run on every batch. Choose `layers` that always run.")
