"""The outcome of the trial passes, from which the rest of planning decides."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import nn

from lightning_geom.probing.planning.layouts import SampleRows, find_sample_rows
from lightning_geom.probing.planning.path import NetworkPath, find_path
from lightning_geom.probing.planning.teachers import is_frozen, is_within
from lightning_geom.probing.planning.trace import Call, Response, Trace, Value
from lightning_geom.probing.reading.hooks import CallId, Place
from lightning_geom.probing.reading.layer_spec import Layout
from lightning_geom.probing.reading.names import OneLayer, Selector, SpreadLayers, call_name, matches
from lightning_geom.runtime.batches import Batch
from lightning_geom.runtime.passes import Caller


@dataclass(frozen=True, eq=False)
class Trials:
    """All that the trial passes showed about one way of running the model. It is the same on every rank.

    Attributes:
        modules: The model's modules by name, with stand-ins for the activations that are written as functions.
        batches: The trial batches, the largest last.
        traces: One for each of them.
        responses: How each tensor of the last trace responded to changes.
        teachers: The modules that are not frozen, but that training was seen not to reach.
        ran_to_the_end: Whether a step was allowed to go on after its loss.
    """

    caller: Caller
    modules: dict[str, nn.Module]
    batches: tuple[Batch, ...]
    traces: tuple[Trace, ...]
    responses: Mapping[Place, Response]
    teachers: Collection[str]
    ran_to_the_end: bool

    @property
    def trace(self) -> Trace:
        """The trace of the largest batch."""
        return self.traces[-1]

    @cached_property
    def path(self) -> NetworkPath:
        if not self.caller.is_step:
            return NetworkPath(body=frozenset(call.top for call in self.trace.calls.values()))
        return find_path(self.trace, self.modules, self.is_data, self.is_trained)

    @cached_property
    def calls_on_path(self) -> list[Call]:
        return [call for call in self.trace.calls.values() if call.top in self.path.all]

    @cached_property
    def places(self) -> list[Place]:
        """Every place that had a tensor in all trials, in the order of the pass."""
        both = [Place(call_id, side) for call_id in self.trace.calls for side in ("input", "output")]
        always = [place for place in both if all(trace.value(place) for trace in self.traces)]
        return sorted(always, key=self.trace.time_of)

    @cached_property
    def places_on_path(self) -> list[Place]:
        return [place for place in self.places if self.trace.calls[place.call].top in self.path.all]

    @cached_property
    def unreached(self) -> list[str]:
        """The trained modules that did not run."""
        return [name for name in self.trace.unreached if name not in self.teachers]

    @property
    def stops_short(self) -> bool:
        """Whether the step failed before all trained modules had run."""
        return any(trace.failure and set(trace.unreached) - set(self.teachers) for trace in self.traces)

    def is_trained(self, name: str) -> bool:
        """Return whether a module has trainable weights, and is not a teacher or made only of teachers."""
        if is_frozen(self.modules[name]) or name in self.teachers:
            return False
        weighted = [inner for inner in self.trace.weighted_modules if is_within(inner, name)]
        return not weighted or any(inner not in self.teachers for inner in weighted)

    def follows_side_call(self, place: Place) -> bool:
        """Return whether the module at `place` has already run on something else than the batch, as an agent's does."""
        earlier = [Place(CallId(place.call.module, nth), place.side) for nth in range(place.call.nth)]
        others = [value for each in earlier if (value := self.trace.value(each)) and not self.is_data(each)]
        return any(value.shape != self.value(place).shape for value in others)

    def module_at(self, place: Place) -> nn.Module:
        return self.modules[place.call.module]

    def values(self, place: Place) -> list[Value]:
        return [value for trace in self.traces if (value := trace.value(place)) is not None]

    def value(self, place: Place) -> Value:
        return self.values(place)[-1]

    def shapes(self, place: Place, layout: Layout) -> list[tuple[int, ...]]:
        """Return the tensor's shape in each trial, with the samples first."""
        pairs = zip(self.values(place), self.traces, strict=True)
        return [layout.shape(value.shape, trace.count) for value, trace in pairs]

    def response(self, place: Place) -> Response:
        return self.responses.get(place) or Response()

    def is_random(self, place: Place) -> bool:
        """Return whether the samples' own rows change with the seed, and not only others that were joined to them."""
        response = self.response(place)
        layout = self.rows(place).layout
        if response.random_rows is None or layout is None or (layout.kind, layout.axis) != ("view", 0):
            return response.is_random
        return bool(layout.arrange(response.random_rows, self.trace.count, ())[0].any())

    def is_data(self, place: Place) -> bool:
        """Return whether a tensor is computed from the batch, and not only from noise, constants or labels."""
        value = self.trace.value(place)
        if value is None:
            return False
        label_vectors = self.trace.label_vectors
        if len(self.trace.fields) == len(label_vectors):  # The samples are texts or arrays, which leave no trail.
            return bool(value.lineage.entries) and not self.response(place).is_random
        return bool(value.lineage.fields - label_vectors or self.response(place).changes)

    @cached_property
    def _rows(self) -> dict[Place, SampleRows]:
        found: dict[Place, SampleRows] = {}
        layouts_by_length: dict[int, Layout | None] = {}
        for place in self.places:
            length = self.value(place).shape[0]
            response = self.response(place)
            found[place] = find_sample_rows(self.values(place), response, self.traces, layouts_by_length.get(length))
            if response.changes:
                layouts_by_length[length] = found[place].layout
        return found

    def rows(self, place: Place) -> SampleRows:
        """Return where each sample lies in the tensor at `place`, or why that is not known."""
        if place in self._rows:
            return self._rows[place]
        if self.trace.value(place):
            return SampleRows(None, "it does not run on every batch")
        return SampleRows(None, "it has no dense float tensor")

    @cached_property
    def names(self) -> dict[CallId, str]:
        """The layer name of each call. A module's calls on the network's path are numbered first."""
        by_module: dict[str, list[Call]] = defaultdict(list)
        for call in sorted(self.trace.calls.values(), key=lambda call: (call.top not in self.path.all, call.started)):
            by_module[call.module].append(call)
        return {call.id: call_name(name, nth) for name, calls in by_module.items() for nth, call in enumerate(calls)}

    def name(self, place: Place) -> str:
        return self.names[place.call] + (".input" if place.side == "input" else "")

    def _matching_calls(self, selector: str | type[nn.Module]) -> list[Call]:
        calls = list(self.trace.calls.values())
        if exact := [call for call in calls if selector in (self.names[call.id], call.module)]:
            return exact
        readable = [call for call in calls if call.module and self.rows(call.output_place).layout]
        return [
            call
            for call in readable
            if any(matches(selector, name, self.modules[call.module]) for name in (call.module, self.names[call.id]))
        ]

    def select(self, selector: Selector) -> list[Place]:
        """Return the places that a user's selector means.

        A module's name means all its calls on the path, `name-2` means the second, and `name.input` what it gets.
        """
        if isinstance(selector, OneLayer):
            return [place for place in self.select(selector.name or "") if self.name(place) == selector.name]
        assert not isinstance(selector, SpreadLayers)  # The planner chooses those.
        calls = self._matching_calls(selector)
        on_path = {call.module for call in calls if call.top in self.path.all}
        if found := [call for call in calls if call.top in self.path.all or call.module not in on_path]:
            return [call.output_place for call in found]
        return [Place(call_id, "input") for call_id, name in self.names.items() if selector == f"{name}.input"]

    def missing(self, selectors: Sequence[Selector]) -> list[Selector]:
        return [selector for selector in selectors if not self.select(selector)]
