"""The plan of a measurement: how to call the model, and what to read where."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn

from lightning_geom._errors import ProbeError
from lightning_geom.probing import selection
from lightning_geom.probing.calling import Caller, ForwardFn
from lightning_geom.probing.discovery import find_caller
from lightning_geom.probing.masks import MASK_KINDS
from lightning_geom.probing.names import INPUT, Selector, layer_modules, matches
from lightning_geom.probing.pooling import TOKEN_POOLINGS, Pooling, pool
from lightning_geom.probing.runtime import Runtime
from lightning_geom.probing.selection import Side
from lightning_geom.probing.sources import Batch
from lightning_geom.probing.tracing import Call, MaskOrigin, Sighting, Trace


@dataclass(frozen=True)
class Tap:
    """One place to read: a side of the `nth` call of a module."""

    name: str
    module_name: str
    nth: int
    side: Side
    batch_axis: int
    token_axis: int | None  # Counted with the batch axis first.
    pooling: Pooling
    width: int
    dtype: torch.dtype
    relus: int  # How many ReLU modules have run by this point.


@dataclass
class Plan:
    caller: Caller
    taps: list[Tap]  # The input, then layers in execution order.
    mask: tuple[MaskOrigin, int] | None  # With its batch axis.
    features: str
    input_description: str
    doubts: list[str]
    model_inputs: set[int]  # Positions in the batch that cannot be the labels.


class Planner:
    """Turns the traces of the trial batches into taps."""

    def __init__(self, runtime: Runtime, traces: list[Trace]) -> None:
        self.runtime, self.traces = runtime, traces
        self.modules = layer_modules(runtime.model)
        self.sequence_first = any(getattr(m, "batch_first", True) is False for m in self.modules.values())
        self.calls = [call for call in traces[0].calls.values() if self._batch_axis(call, "output") is not None]
        self.mask = self._choose_mask()
        self._decoder = selection.decoder_start(list(traces[0].calls.values()))

    def _sightings(self, call: Call, side: Side) -> list[Sighting]:
        found = [getattr(each.calls.get(call.name), side, None) for each in self.traces]
        return [] if None in found else found  # type: ignore[return-value]

    def _axes(self, shapes: Sequence[tuple[int, ...]]) -> list[int]:
        pairs = list(zip(shapes, self.traces, strict=False))
        return [axis for axis in (0, 1) if pairs and all(s[axis : axis + 1] == (t.count,) for s, t in pairs)]

    def _batch_axis(self, call: Call, side: Side) -> int | None:
        sightings = self._sightings(call, side)
        axes = self._axes([sighting.shape for sighting in sightings])
        if axes and self.sequence_first and len(sightings[0].shape) == 3 and not sightings[0].packed:
            contradicted = getattr(call.module, "batch_first", True) is False and axes == [0] and len(sightings) == 1
            if (len(axes) == 2 and self.traces[0].count > 1) or contradicted:
                raise ProbeError(
                    f"Cannot tell the batch axis from the time axis in {call.name}, of shape {sightings[0].shape}. "
                    "Pass `probe=` a DataLoader over a map-style data set."
                )
        return axes[0] if axes else None

    def _choose_mask(self) -> tuple[MaskOrigin, int] | None:
        for origin in sorted(self.traces[0].masks, key=lambda origin: MASK_KINDS.index(origin[0])):
            shapes = [each.masks.get(origin, ()) for each in self.traces]
            axes = self._axes(shapes)
            # A square `mask` may be a causal one.
            if axes and (origin[0] != "mask" or axes == [0]):
                return origin, axes[0]
        return None

    def _token_axis(self, sightings: list[Sighting], batch_axis: int) -> int | None:
        if sightings[0].packed:
            return 1
        if self.mask is None or len(sightings[0].shape) != 3:
            return None
        origin, mask_axis = self.mask
        lengths = [each.masks[origin][1 - mask_axis] for each in self.traces]
        for axis, actual in ((1, 1 - batch_axis), (2, 2)):
            if all(sighting.shape[actual] == length for sighting, length in zip(sightings, lengths, strict=True)):
                return axis
        # Packing drops the padding that all sequences share, so its lengths may fall short.
        return 1 if origin[0] == "packed lengths" else None

    def tap(self, call: Call, side: Side, pooling: Pooling, name: str | None = None) -> Tap:
        name = name or (call.name if side == "output" else f"{call.name}.input")
        batch_axis, sightings = self._batch_axis(call, side), self._sightings(call, side)
        if batch_axis is None:
            shape = getattr(getattr(call, side), "shape", None)
            raise ProbeError(
                f"Layer {name} has no float output with one entry per sample (shape {shape} for "
                f"{self.traces[0].count} samples). Choose other `layers`, or pass a `forward_fn` that runs one view."
            )
        token_axis, seen = self._token_axis(sightings, batch_axis), sightings[0]
        example = torch.zeros((), dtype=seen.dtype, device=self.runtime.device).expand(seen.shape)
        example = example.movedim(batch_axis, 0)[:2].contiguous()
        mask = None
        if token_axis is not None:
            example = example.movedim(token_axis, 1)
            mask = torch.ones(example.shape[:2], dtype=torch.bool, device=example.device)
        width = pool(example, mask, pooling).shape[1]
        dtype = torch.float64 if seen.dtype == torch.float64 else torch.float32
        relus = sum(isinstance(c.module, nn.ReLU) and c.finished <= _moment((call, side)) for c in self.calls)
        return Tap(name, call.module_name, call.nth, side, batch_axis, token_axis, pooling, width, dtype, relus)

    def input_tap(self, pooling: Pooling, ragged: bool) -> tuple[Tap, str]:
        """The first float tensor that a module gets, or the first embedding of token ids."""
        for call in sorted(self.traces[0].calls.values(), key=lambda call: call.started):
            embeds = isinstance(call.module, nn.Embedding | nn.EmbeddingBag)
            side: Side = "output" if embeds else "input"
            if self._batch_axis(call, side) is not None:
                # The input keeps all that it holds, unless its size varies and it must be pooled.
                own = None if not ragged or self.mask else "mean" if pooling in TOKEN_POOLINGS else pooling
                where = f"the embedding {call.name}" if embeds else f"what {call.module_name or 'the model'} gets"
                return self.tap(call, side, own, INPUT), where
        raise ProbeError(
            "No module received a float tensor or token ids with one entry per sample. TorchScript modules and "
            "calls of `.forward()` cannot be watched; `forward_fn` can call a module as `module(x)`."
        )

    def has_other_padding(self, call: Call) -> bool:
        """Whether this is a sequence in or after the decoder of a model whose mask is that of its encoder."""
        is_sequence = call.output is not None and len(call.output.shape) == 3
        return self.mask is not None and is_sequence and self._decoder is not None and call.finished > self._decoder

    def automatic(self) -> tuple[list[tuple[Call, Side]], tuple[Call, Side]]:
        """The automatic layers, and the one among them that the head reads."""
        if not self.calls:
            raise ProbeError(
                "No layer has an output with one entry per sample. Pass a `forward_fn` that runs one view."
            )
        calls = [call for call in self.calls if not self.has_other_padding(call)] or self.calls
        chosen = selection.candidates(calls, self.modules)
        features = selection.head_features(calls, chosen)
        if self._batch_axis(*features) is None:
            features = chosen[-1], "output"
        places = in_order([*((call, "output") for call in chosen), features])
        return [places[k] for k in selection.thin(len(places), places.index(features))], features

    def named(self, selector: Selector) -> list[tuple[Call, Side]]:
        """A module's name selects all its calls; `name-2` selects one; `name.input` what it gets."""
        calls = list(self.traces[0].calls.values())
        exact = [call for call in calls if selector in (call.name, call.module_name)]
        loose = [
            call
            for call in self.calls
            if call.module_name and any(matches(selector, name, call.module) for name in (call.name, call.module_name))
        ]
        outputs: list[tuple[Call, Side]] = [(call, "output") for call in exact or loose]
        return outputs or [(call, "input") for call in calls if selector == f"{call.name}.input"]


def _moment(place: tuple[Call, Side]) -> int:
    return place[0].finished if place[1] == "output" else place[0].started


def in_order(places: list[tuple[Call, Side]]) -> list[tuple[Call, Side]]:
    return sorted(set(places), key=_moment)


def make_plan(
    runtime: Runtime,
    trials: list[Batch],
    *,
    layers: Sequence[Selector] | None,
    also: str | None,
    pooling: Pooling,
    forward_fn: ForwardFn | None,
    ragged: bool,
) -> Plan:
    """Plan to read `layers` (None for automatic, empty for the head's features alone) and the layer `also`."""
    caller, traces = find_caller(runtime, trials, forward_fn, layers or ())
    planner = Planner(runtime, traces)
    first, input_description = planner.input_tap(pooling, ragged)
    places, features = planner.automatic()
    doubts = []
    if layers is not None:
        places = [] if layers else [features]
    for selector in [*(layers or ()), *([also] if also else [])]:
        found = [] if selector == INPUT else planner.named(selector)
        places += found
        if not found and selector != INPUT:
            doubts.append(f"Layer {selector!r} did not run in {caller.description}. Check `layers` or `forward_fn`.")
            if selector == also:
                raise ProbeError(doubts[-1])
    if doubts and not places:
        raise ProbeError(doubts[0])
    places = in_order(places)
    if padded := [call.name for call, _ in places if planner.has_other_padding(call) and pooling in (None, "auto")]:
        doubts.append(f"{', '.join(padded)} may have other padding than the encoder's mask shows. Set `pooling`.")
    taps = [first, *(planner.tap(call, side, pooling) for call, side in places)]
    head = taps[1 + places.index(features)] if features in places else taps[-1]
    return Plan(caller, taps, planner.mask, head.name, input_description, doubts, traces[0].model_inputs)
