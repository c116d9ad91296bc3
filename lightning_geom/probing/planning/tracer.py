"""Recording a `Trace`: which modules run on a trial batch, in which order, and where their tensors come from."""

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils.rnn import PackedSequence
from torchmetrics import Metric

from lightning_geom.probing.planning.activations import ActivationFinder, is_activation_or_pool
from lightning_geom.probing.planning.flow import Flow
from lightning_geom.probing.planning.inspector import Inspector, Ownership
from lightning_geom.probing.planning.teachers import is_frozen
from lightning_geom.probing.planning.trace import (
    PACKED_LENGTHS,
    PADDING_INDEX,
    TOKEN_IDS,
    Call,
    Field,
    Identity,
    MaskCandidate,
    Trace,
    Value,
)
from lightning_geom.probing.reading.functions import FunctionalActivation, FunctionCall, FunctionWatcher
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
from lightning_geom.probing.reading.names import has_weights
from lightning_geom.runtime.batches import fields, keyed_tensors, label_fields, main_field, primary, tensors
from lightning_geom.runtime.passes import Caller
from lightning_geom.runtime.state.allocation import AllocationLimit
from lightning_geom.runtime.state.tensors import operands

# The tensor methods by which values leave torch, and may go on to anywhere.
_EXPORTS = ("numpy", "tolist", "__array__")
# A last function on more outputs than this caps a language model's logits, which are too costly to compute.
_MOST_OUTPUTS = 8192


class _Running(NamedTuple):
    """A call that has started, with the tensors, the keys of mappings and the mask candidates that it was given."""

    call: Call
    given: set[Identity]
    keys: set[Any]
    candidates: list[MaskCandidate]


def _main_output(values: list[Value], given: set[Identity], passes_on: bool) -> Value | None:
    """Return the first tensor that a module computed from the data, or the deepest of a pyramid of feature maps.

    A module that `passes_on` the dictionary that it got has added to it, so there it is the last one.
    """
    # The first part of an identity is shared by a tensor and its slices.
    given_contents = {identity[0] for identity in given}
    new = [value for value in values if value.identity not in given]
    if passes_on and (added := [value for value in new if value.lineage.fields]):
        return max(reversed(added), key=lambda value: (value.lineage.depth, value.identity[0]))
    own = [value for value in new if value.identity[0] not in given_contents] or new or values
    own = [value for value in own if value.lineage.fields] or own
    if not own:
        return None
    rank = len(own[0].shape)
    gets_deeper = all(len(b.shape) == rank and a.lineage.depth < b.lineage.depth for a, b in pairwise(own))
    is_pyramid = gets_deeper and (rank > 3 or (rank == 3 and len(own) > 2))
    return own[-1] if is_pyramid else own[0]


def _may_mark_padding(name: str, tensor: Tensor) -> bool:
    if tensor.layout != torch.strided or tensor.is_nested:
        return False
    is_matrix = tensor.ndim >= 2 and sum(size > 1 for size in tensor.shape) <= 2
    return is_matrix and ("mask" in name or tensor.dtype == torch.bool)


def _data_of(activation: Activation) -> Tensor:
    return activation.data if isinstance(activation, PackedSequence) else activation


def _host_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().clone()


class Tracer(Watcher):
    """Watches one pass. Unless `runs_to_the_end`, a step is stopped once its loss is seen and all its modules have run.

    What follows the loss is logging and bookkeeping, which should not see the probe. The same holds once the step
    takes its predictions out of torch.
    """

    def __init__(
        self,
        modules: dict[str, nn.Module],
        caller: Caller,
        count: int,
        runs_to_the_end: bool,
        limit: AllocationLimit,
        ownership: Ownership | None,
        finds_activations: bool,
    ) -> None:
        self._metrics = {name for name, module in modules.items() if isinstance(module, Metric)}
        inside_metrics = tuple(f"{name}." for name in self._metrics)
        super().__init__({name: module for name, module in modules.items() if not name.startswith(inside_metrics)})
        self._caller = caller
        self._count = count
        self._runs_to_the_end = runs_to_the_end
        self._limit = limit
        self._flow = Flow(count, self._on_scalar, self._on_operation)
        self._inspector = Inspector(self._flow, ownership)
        self._finder = ActivationFinder(self._is_hidden) if finds_activations else None
        real = {name: m for name, m in self.modules.items() if name and not isinstance(m, FunctionalActivation)}
        self._functions = FunctionWatcher(real, self.after_function)
        self._latest_output: Value | None = None
        self._stack: list[_Running] = []
        self._clock = 0
        self._top_calls = 0
        # What a step calls before its first module with weights is preprocessing.
        self._is_in_network = not caller.is_step
        self._data_entries: set[int] = set()
        self._candidates_by_identity: dict[Identity, MaskCandidate] = {}
        self._label_vectors: set[int] = set()
        self._gradient_from_loss = 0
        self._gradient_from_outputs = 0
        self._unreached = {
            name: module
            for name, module in self.modules.items()
            if name and next(module.parameters(recurse=False), None) is not None and not is_frozen(module)
        }
        # The rest become the fields of the trace that have these names.
        self._calls: dict[CallId, Call] = {}
        self._fields: list[Field] = []
        self._main_field: int | None = None
        self._label_fields: dict[Any, int] = {}
        self._given_fields: set[int] = set()
        self._entries: list[Place] = []
        self._mask_candidates: dict[tuple[CallId | None, str | int], MaskCandidate] = {}
        self._carried_state: set[tuple[str, str]] = set()
        self._weighted_modules: list[str] = []
        self._modules_in_loss = 0

    def _stop_if_done(self) -> None:
        if self._caller.is_step and not (self._stack or self._unreached or self._runs_to_the_end):
            raise StopPass

    def _on_operation(self, name: str, args: tuple[Any, ...], results: list[Tensor]) -> None:
        if self._caller.is_training_step:  # It may call `train()`, or ask for dropout itself.
            self._inspector.notices_dropout = (
                bool(self._stack) and not self.modules[self._stack[-1].call.module].training
            )
        self._inspector.see(name, args, results)

    def _is_hidden(self, tensor: Tensor) -> bool:
        """Return whether a tensor holds the units of a layer, and not attention scores, norms, boxes or one output."""
        lineage = self._flow.lineage(tensor)
        if not lineage.depth or (lineage.width or 1) == 1 or tensor.ndim < 2 or self._limit.is_placeholder(tensor):
            return False
        if (latest := self._latest_output) is None or lineage.depth > latest.lineage.depth:
            return lineage.width in tensor.shape[1:]
        # What the last module gave may since have been pooled, flattened, joined to others or halved for a gate.
        keeps_units = lineage.width in tensor.shape[1:] or 2 * tensor.numel() >= math.prod(latest.shape)
        is_scores = tensor.ndim > len(latest.shape)
        return bool(latest.lineage.depth) and len(tensor) == latest.shape[0] and keeps_units and not is_scores

    def after_function(self, call: FunctionCall) -> None:
        super().after_function(call)
        if call.site.function in _EXPORTS and call.args[0].ndim and self._flow.lineage(call.args[0]).depth:
            self._stop_if_done()
        running = self.modules[self._stack[-1].call.module] if self._stack else None
        if (
            self._finder is None
            or isinstance(running, Metric)
            or (running is not None and is_activation_or_pool(running))
        ):
            return
        is_in_network = bool(self._stack) and has_weights(self.modules[self._stack[0].call.module])
        is_logits = isinstance(call.result, Tensor) and (self._flow.lineage(call.result).width or 0) > _MOST_OUTPUTS
        self._finder.see(call, is_in_network and not is_logits)

    def _on_scalar(self, scalar: Tensor) -> None:
        lineage = self._flow.lineage(scalar)
        if lineage.fields - self._label_vectors:  # A generator's loss comes before any data are seen.
            self._flow.observed.has_loss = True
            self._modules_in_loss |= lineage.modules
            self._gradient_from_loss |= self._flow.modules_with_gradient(scalar)
            self._stop_if_done()

    def _value(self, activation: Activation, index: int = 0) -> Value:
        data = _data_of(activation)
        return Value(
            shape=tuple(unpack(activation)[0].shape),
            dtype=data.dtype,
            lineage=self._flow.lineage(data),
            identity=self._flow.identity(data),
            is_packed=data is not activation,
            index=index,
            is_placeholder=self._limit.is_placeholder(data),
        )

    def _add_entry(self, tensor: Tensor, place: Place, keeps_earlier: bool = False) -> None:
        """Record that data enter the network at `place`."""
        number = frozenset([len(self._entries)])
        self._entries.append(place)
        lineage = self._flow.lineage(tensor)
        if lineage.fields:
            self._data_entries |= number
        entries = lineage.entries | number if keeps_earlier else number
        aligned = lineage.aligned_entries | number if keeps_earlier else number
        self._flow.tag(tensor, entries=entries, aligned_entries=aligned, joins_columns=False)

    def _add_entry_if_new(self, tensor: Tensor, place: Place) -> None:
        lineage = self._flow.lineage(tensor)
        joins_columns = lineage.joins_columns and not lineage.depth
        # Real samples may be concatenated to generated ones, whose input was noise.
        brings_data = lineage.fields - self._label_vectors and not lineage.entries & self._data_entries
        if joins_columns or brings_data or not lineage.entries:
            self._add_entry(tensor, place, keeps_earlier=joins_columns)

    def _add_mask_candidate(self, key: tuple[CallId | None, str | int], name: str, tensor: Tensor) -> MaskCandidate:
        identity = self._flow.identity(tensor)
        if identity not in self._candidates_by_identity:
            candidate = MaskCandidate(_host_copy(tensor), set())
            self._candidates_by_identity[identity] = self._mask_candidates[key] = candidate
        self._candidates_by_identity[identity].names.add(name)
        return self._candidates_by_identity[identity]

    def _mask_candidates_among(self, call_id: CallId, arguments: dict[str, Any]) -> list[MaskCandidate]:
        module = self.modules[call_id.module]
        has_padding_index = getattr(module, "padding_idx", None) is not None
        takes_ids = has_padding_index or isinstance(module, nn.Embedding)
        found = []
        for name, value in arguments.items():
            if isinstance(value, PackedSequence):
                mask = unpack(value)[1]
                assert mask is not None
                aligned = self._flow.lineage(value.data).aligned_entries
                self._mask_candidates[call_id, name] = MaskCandidate(mask.cpu(), {PACKED_LENGTHS}, aligned)
            elif not isinstance(value, Tensor) or value.is_nested:
                continue
            elif takes_ids and not value.is_floating_point():
                found.append(MaskCandidate(_host_copy(value), {PADDING_INDEX if has_padding_index else TOKEN_IDS}))
                self._mask_candidates[call_id, name] = found[-1]
            elif _may_mark_padding(name, value):
                found.append(self._add_mask_candidate((call_id, name), name, value))
        return found

    def enter(self, call_id: CallId, arguments: dict[str, Any]) -> None:
        if call_id.module in self._metrics:
            self._stop_if_done()
        flow = self._flow
        module = self.modules[call_id.module]
        is_top = not self._stack
        if self._finder is not None and has_weights(module):
            self._finder.keep_all()
        with flow.paused():
            self._clock += 1
            if is_top:
                self._top_calls += 1
            passed = {name: v for name, v in arguments.items() if isinstance(v, Tensor | Mapping)}
            given = tensors(arguments if is_top else passed)
            identities = {flow.identity(tensor) for tensor in given}
            if has_weights(module) or not has_weights(self.modules.get("", module)):
                self._is_in_network = True
                self._given_fields |= {n for n, field in enumerate(self._fields) if field.identity in identities}
            main = main_input(arguments)
            if main is not None and self._is_in_network:
                self._add_entry_if_new(main, Place(call_id, "input"))
            follows = frozenset().union(*(flow.lineage(tensor).top_calls for tensor in given))
            value = None if main is None else self._value(main)
            call = Call(call_id, self._clock, self._top_calls, is_top, follows, value)
            keys = {key for value in passed.values() if isinstance(value, Mapping) for key in fields(value)}
            self._stack.append(_Running(call, identities, keys, self._mask_candidates_among(call_id, arguments)))

    def _tag_outputs(self, call_id: CallId, outputs: list[Activation]) -> None:
        name = call_id.module
        module = self.modules[name]
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and outputs and isinstance(outputs[0], Tensor):
            if not self._flow.lineage(outputs[0]).entries:
                self._add_entry(outputs[0], Place(call_id, "output"))
        if name and any(not is_lazy(p) and p.ndim > 1 for p in module.parameters(recurse=False)):
            if name not in self._weighted_modules:
                self._weighted_modules.append(name)
            for output in outputs:
                self._flow.tag_module(_data_of(output), 1 << self._weighted_modules.index(name))

    def _finish_top_call(self, call: Call, output: Any) -> None:
        for tensor in tensors(output):
            self._flow.tag(tensor, top_calls=self._flow.lineage(tensor).top_calls | {call.top})
            self._gradient_from_outputs |= self._flow.modules_with_gradient(tensor)
        inside = set(map(id, self.modules[call.module].modules()))
        self._unreached = {name: module for name, module in self._unreached.items() if id(module) not in inside}

    def leave(self, call_id: CallId, output: Any) -> None:
        while self._stack[-1].call.id != call_id:  # The user's code caught an error inside.
            self._stack.pop()
        call, given, keys, candidates = self._stack.pop()
        found = activations(output)
        with self._flow.paused():
            self._clock += 1
            self._tag_outputs(call_id, found)
            values = [self._value(activation, index) for index, activation in enumerate(found)]
            main = _main_output(
                values, given, passes_on=isinstance(output, Mapping) and bool(keys & set(fields(output)))
            )
            self._latest_output = main
            largest = self._flow.observed.largest_bytes
            self._calls[call_id] = replace(call, output=main, finished=self._clock, largest_bytes=largest)
            for candidate in candidates:
                if candidate.aligned_entries is None and main is not None:
                    candidate.aligned_entries = main.lineage.aligned_entries
            if call.is_top:
                self._finish_top_call(call, output)
        self._inspector.after_call(call_id)
        # A regulariser may have come before this call, and the loss on its output is then still to come.
        awaits_loss = main is not None and bool(main.lineage.modules & ~self._modules_in_loss)
        if call.is_top and self._flow.observed.has_loss and not awaits_loss:
            self._stop_if_done()

    def _tag_fields(self, batch: Any) -> None:
        main = tensors(main_field(primary(batch)))
        of_first_loader = {id(tensor) for tensor in tensors(primary(batch))}
        label_keys = {id(value): key for key, value in label_fields(batch).items()}
        for number, (keys, tensor) in enumerate(keyed_tensors(batch)):
            self._flow.tag(tensor, fields=frozenset([number]), copied_fields=frozenset([number]))
            name = str(keys[-1]) if keys else ""
            path = "batch" + "".join(f"[{key!r}]" for key in keys)
            # A nested tensor has no shape to compare masks and labels with.
            dense = torch.empty(0, 0, device="cpu") if tensor.is_nested else _host_copy(tensor)
            self._fields.append(Field(dense, name, path, self._flow.identity(tensor)))
            if main and tensor is main[0]:
                self._main_field = number
            if id(tensor) in label_keys:
                self._label_fields[label_keys[id(tensor)]] = number
                if tensor.ndim == 1:
                    self._label_vectors.add(number)
            if id(tensor) in of_first_loader and _may_mark_padding("mask", tensor):
                self._add_mask_candidate((None, number), name, tensor)

    def _has_row_per_sample(self, value: Any) -> bool:
        if not isinstance(value, Tensor | tuple):
            return False
        computed = [x for x in operands([value]) if self._flow.lineage(x).fields and self._flow.lineage(x).depth]
        return any(self._count in tensor.shape[:2] for tensor in computed)

    def run(self, batch: Any) -> None:
        """Run the caller on `batch`. Call inside `Runtime.passes`."""
        self._tag_fields(batch)
        try:
            with self._flow.no_grad_blocks, self._flow:
                self.watch(lambda: self._caller.run(batch))
        finally:
            for name, module in self.modules.items():
                attributes = vars(module) | module._buffers
                self._carried_state |= {(name, key) for key, v in attributes.items() if self._has_row_per_sample(v)}

    @property
    def is_between_modules(self) -> bool:
        """Whether a step has run some modules and is inside none. There it may well miss gradients or a logger."""
        return self._caller.is_step and not self._stack and bool(self._calls)

    def trace(self, failure: str | None) -> Trace:
        return Trace(
            count=self._count,
            calls=self._calls,
            fields=tuple(self._fields),
            main_field=self._main_field,
            label_fields=self._label_fields,
            given_fields=frozenset(self._given_fields),
            entries=tuple(self._entries),
            mask_candidates=self._mask_candidates,
            carried_state=frozenset(self._carried_state),
            observed=self._flow.observed,
            inspection=self._inspector.found,
            unreached=tuple(self._unreached),
            weighted_modules=tuple(self._weighted_modules),
            modules_in_loss=self._modules_in_loss,
            modules_with_gradient=self._gradient_from_loss or self._gradient_from_outputs,
            activations=() if self._finder is None else self._finder.activations,
            failure=failure,
        )
