"""The forward pass of a measurement: hooks write each layer's rows straight into one matrix."""

from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from lightning_geom._errors import ProbeError
from lightning_geom.probing.labels import Columns, LabelFn, read_columns
from lightning_geom.probing.masks import batch_masks, find_masks, named_arguments, unpack
from lightning_geom.probing.names import layer_modules
from lightning_geom.probing.plan import Plan, Tap
from lightning_geom.probing.pooling import pool
from lightning_geom.probing.randomness import reseed
from lightning_geom.probing.runtime import Runtime
from lightning_geom.probing.sketch import Sketch
from lightning_geom.probing.sources import Batch
from lightning_geom.probing.tracing import main_input, main_output
from lightning_geom.probing.weights import scratch_weights


def stored_width(tap: Tap, sketch: Sketch | None) -> int:
    return tap.width if sketch is None else min(tap.width, sketch.width)


class _Pass:
    """The hooks of one batch."""

    def __init__(self, plan: Plan, sketch: Sketch | None, targets: dict[str, Tensor], count: int) -> None:
        self.plan, self.sketch, self.targets, self.count = plan, sketch, targets, count
        self.listening = False
        self.mask: Tensor | None = None
        self.calls: Counter[Tap] = Counter()
        self.waiting: list[tuple[Tap, Tensor]] = []

    def listen(self) -> None:
        self.listening = True

    def _take_mask(self, masks: dict[str, Tensor]) -> None:
        assert self.plan.mask is not None
        (kind, _), axis = self.plan.mask
        if self.mask is None and kind in masks:
            self.mask = masks[kind].movedim(axis, 0)

    def _on_mask(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self.listening:
            self._take_mask(find_masks(named_arguments(module, args, kwargs), module))

    def _on_input(self, tap: Tap, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._on_value(tap, main_input(named_arguments(module, args, kwargs)))

    def _on_output(self, tap: Tap, _module: nn.Module, _args: Any, output: Any) -> None:
        self._on_value(tap, main_output(output))

    def _on_value(self, tap: Tap, value: Tensor | PackedSequence | None) -> None:
        if not self.listening or value is None:
            return
        self.calls[tap] += 1
        if self.calls[tap] != tap.nth + 1:
            return
        if isinstance(value, PackedSequence):
            self._write(tap, *unpack(value))
        elif tap.token_axis is None:
            self._write(tap, value.movedim(tap.batch_axis, 0), None)
        else:
            tokens = value.movedim(tap.batch_axis, 0).movedim(tap.token_axis, 1)
            if self.mask is None:
                self.waiting.append((tap, tokens.clone()))  # A later module is given the mask.
            else:
                self._write(tap, tokens, self.mask)

    def _write(self, tap: Tap, value: Tensor, mask: Tensor | None) -> None:
        if mask is not None:
            mask = nn.functional.pad(mask.to(value.device), (0, value.shape[1] - mask.shape[1]))
        rows = pool(value.detach(), mask, tap.pooling)
        if rows.shape != (self.count, tap.width):
            raise ProbeError(
                f"Layer {tap.name} gave rows of shape {tuple(rows.shape)} where {(self.count, tap.width)} was "
                "expected. If its size varies between batches, pass an attention mask or set `pooling`."
            )
        target = self.targets[tap.name]
        rows = rows[: len(target)].to(target.device)
        if self.sketch is not None and tap.width > self.sketch.width:
            self.sketch.into(target, rows)
        else:
            target.copy_(rows)

    def run(self, modules: dict[str, nn.Module], batch: Any) -> None:
        with ExitStack() as stack:
            if self.plan.mask is not None:
                if (owner := self.plan.mask[0][1]) is None:
                    self._take_mask(batch_masks(batch))
                else:
                    stack.enter_context(modules[owner].register_forward_pre_hook(self._on_mask, with_kwargs=True))
            for tap in self.plan.taps:
                module = modules[tap.module_name]
                if tap.side == "input":
                    handle = module.register_forward_pre_hook(partial(self._on_input, tap), with_kwargs=True)
                else:
                    handle = module.register_forward_hook(partial(self._on_output, tap))
                stack.enter_context(handle)
            self.plan.caller.run(batch, self.listen)
        for tap, tokens in self.waiting:
            unpadded = torch.ones(tokens.shape[:2], dtype=torch.bool)
            self._write(tap, tokens, unpadded if self.mask is None else self.mask)
        if silent := [tap.name for tap in self.plan.taps if self.calls[tap] <= tap.nth]:
            raise ProbeError(f"{', '.join(silent)} did not run on every batch. Choose `layers` that always run.")


def capture(
    runtime: Runtime,
    plan: Plan,
    batches: Iterable[tuple[int, Batch]],
    size: int,
    sketch: Sketch | None,
    label_fn: LabelFn | None,
    seed: int,
) -> tuple[dict[str, Tensor], dict[int, Columns]]:
    """Rows by layer, and possible labels by batch position, the same on every rank.

    `batches` are this rank's, each with the position of its first sample. One at or past `size` is only
    run, which keeps the ranks of a sharded model in step.
    """
    device = torch.device("cpu") if runtime.device.type == "mps" else runtime.device
    columns = {}
    guard = scratch_weights(runtime.model, runtime.sharded) if plan.caller.runs_step else nullcontext()
    with runtime.undisturbed(), guard:
        runtime.share_buffers()
        # Each rank fills its own rows of a zero matrix, so a sum gathers them with no further allocation.
        new = torch.zeros if runtime.world_size > 1 else torch.empty
        rows = {tap.name: new(size, stored_width(tap, sketch), dtype=tap.dtype, device=device) for tap in plan.taps}
        modules = layer_modules(runtime.model)
        for start, stored in batches:
            reseed(runtime.device, "batch", seed, start)
            batch = runtime.transfer(stored.load())
            if start < size:
                columns[start] = read_columns(batch, stored.count, label_fn)
            targets = {name: matrix[start : start + stored.count] for name, matrix in rows.items()}
            runtime.run(partial(_Pass(plan, sketch, targets, stored.count).run, modules, batch))
        runtime.add_up(list(rows.values()))
    return rows, {start: found for part in runtime.gather(columns) for start, found in part.items()}


def padded_turns(
    own: Iterable[tuple[int, Batch]], total: int, size: int, filler: Batch, runtime: Runtime
) -> Iterable[tuple[int, Batch]]:
    """This rank's share of `total` batches. A sharded model needs the same number of passes on every rank."""
    done = 0
    for done, entry in enumerate(own, 1):  # noqa: B007
        yield entry
    if runtime.sharded:
        yield from [(size, filler)] * (-(-total // runtime.world_size) - done)
