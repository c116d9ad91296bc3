"""The plan of a measurement: how to call the model, and what to read where."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from lightning_geom._errors import Note, ProbeError, listed
from lightning_geom.probing.layers.calling import ForwardFn, find_call, stops_short
from lightning_geom.probing.layers.checks import check_rows
from lightning_geom.probing.layers.hooks import Place
from lightning_geom.probing.layers.layout import REORDERED
from lightning_geom.probing.layers.masks import MaskFn, Padding, find_paddings, read_mask_fn
from lightning_geom.probing.layers.moments import entrance_taps, is_embedding
from lightning_geom.probing.layers.names import Selector, has_weights, input_name, is_input_name
from lightning_geom.probing.layers.pooling import TOKEN_POOLINGS, Pooling
from lightning_geom.probing.layers.reading import Reader, Take
from lightning_geom.probing.layers.references import References
from lightning_geom.probing.layers.selection import Selection, decoder_start, inner_places, select_layers
from lightning_geom.probing.layers.taps import Tap, TapMaker
from lightning_geom.probing.layers.tokens import TokenPlan, plan_tokens
from lightning_geom.probing.runtime import Caller, Runtime
from lightning_geom.probing.samples.batches import host_copy, map_tensors
from lightning_geom.probing.samples.labels import LabelFn, LabelUse
from lightning_geom.probing.samples.probe import Probe


@dataclass(frozen=True)
class Request:
    """What the user asked for. `layers` is None for the automatic choice, and empty for the head's features alone."""

    layers: Sequence[Selector] | None
    also: str | None  # A layer that must be there.
    pooling: Pooling
    forward_fn: ForwardFn | None
    mask_fn: MaskFn | None
    split: str | None  # Whether the data are those for training, validation or testing.
    exact: bool = False  # Each name in `layers` means one call, as in another plan.
    first_only: bool = False  # Only the first of the layers is read, and no input.
    all_blocks: bool = True
    pairs: tuple[str, str] | None = None
    reads_tokens: bool = False
    label_fn: LabelFn | None = None


@dataclass
class Plan:
    caller: Caller
    taps: list[Tap]  # The inputs, then layers in execution order.
    features: str
    mask_fn: MaskFn | None
    label_use: LabelUse
    notes: list[Note]
    summary: dict[str, str]  # For the message at the start.
    stops_short: bool  # The step failed before some of its modules ran.
    loses_order: bool  # Layers are left out because the model reorders its samples.
    talks_to_ranks: bool
    first_state: dict[tuple[str, str], Any]  # What carries rows from one batch to the next, as it was at first.
    sample_bytes: int  # Roughly the most that a pass holds at once, for each sample.
    pairs: tuple[str, str] | None
    tokens: TokenPlan | None
    has_extra_blocks: bool
    is_sharded: bool
    fixed_inputs: list[str]  # The inputs that no weights have touched.
    entrances: list[Tap]  # What the first weights get of those.
    after_norms: dict[str, int]  # By BatchNorm in execution order, the number of the first tap that follows it.
    trained: list[str]  # The modules with a matrix of weights on which the result depends.

    def read(self, modules: dict[str, nn.Module], taps: Sequence[Tap], count: int, take: Take, batch: Any) -> None:
        """Run one batch, inside `Runtime.passes`."""
        for (name, attribute), value in self.first_state.items():
            setattr(modules[name], attribute, map_tensors(value, Tensor.clone))
        Reader(modules, taps, count, take).read(self.caller, self.mask_fn, batch, self.is_sharded)


class _Planner:
    def __init__(self, runtime: Runtime, probe: Probe, request: Request) -> None:
        self._runtime, self._probe, self._request = runtime, probe, request
        named = [*(request.layers or ()), *([request.also] if request.also else [])]
        self._named = [selector for selector in named if not is_input_name(selector)]
        needed = [*self._named, *(name for name in request.pairs or () if not is_input_name(name))]
        self._survey, self._notes = find_call(runtime, probe, request.split, request.forward_fn, needed)
        self._references, self._paddings = References(self._survey), self._find_paddings()
        longest = max((shape[0] for shape in probe.shapes if shape), default=0)
        self._maker = TapMaker(self._survey, self._paddings, runtime.device, longest)

    def _find_paddings(self) -> list[Padding]:
        given, mask_fn, survey = None, self._request.mask_fn, self._survey
        if mask_fn is not None:
            with self._runtime.ranks.together(), self._runtime.passes(survey.caller) as run:
                read = partial(read_mask_fn, mask_fn)
                given = [run(trial, partial(read, count=trial.count), "trial").cpu() for trial in survey.trials]
        return find_paddings(survey, given)

    def _decoder_sequences(self) -> set[Place]:
        """A padded encoder's decoder has padding of its own, which is often not stated."""
        survey, start = self._survey, decoder_start(list(self._survey.trace.calls.values()))
        stated = [padding for padding in self._paddings if padding.mask.rule != "all"]
        if start is None or not any(padding.stream != frozenset() for padding in stated):
            return set()
        return {p for p in survey.places if survey.trace.moment(p) > start and len(survey.value(p).shape) == 3}

    def _chosen(self, automatic: Selection) -> list[Place]:
        request, survey = self._request, self._survey
        places = list(automatic.places) if request.layers is None else [] if request.layers else [automatic.features]
        places += automatic.blocks if request.layers is None and request.all_blocks else []
        for name in request.pairs or ():
            places += [place for place in survey.select(name) if survey.name(place) == name]
        for selector in self._named:
            found = [place for place in survey.select(selector) if not request.exact or survey.name(place) == selector]
            places += found
            if not found:
                absent = (
                    f"Layer {selector!r} did not run in {survey.caller.description}. Check `layers` or `forward_fn`."
                )
                if selector == request.also or (selector == self._named[-1] and not places):
                    raise ProbeError(absent)
                self._notes.append(Note(absent, is_fault=True))
        return sorted(set(places), key=survey.trace.moment)

    def _note_omissions(self, automatic: Selection) -> None:
        survey, trace = self._survey, self._survey.trace
        problems = [survey.rows(place).problem for place in automatic.unreadable]
        if problems and (trace.observed.sorts_samples or 3 * len(problems) >= automatic.considered):
            names = listed([survey.name(place) for place in automatic.unreadable])
            self._notes.append(Note(f"{names} cannot be measured: {problems[0]}. Naming `layers` ends this warning"))
        weights = {name: sum(p.numel() for p in m.parameters(recurse=False)) for name, m in survey.modules.items()}
        if survey.caller.is_step and (
            stops_short(survey) or 2 * sum(map(weights.__getitem__, trace.unreached)) > sum(weights.values())
        ):
            cause = f"failed ({trace.failure}) before it ran" if trace.failure else "does not run"
            text = f"{survey.caller.description} {cause} {listed(trace.unreached)}, which are left out"
            self._notes.append(Note(f"{text}. A `forward_fn` can run them"))

    def _input_tap(self, name: str, place: Place) -> Tap:
        """An input keeps all that it holds, unless its size varies and it must be pooled."""
        varies = len(self._probe.shapes) > 1 and not self._maker.is_sequence(place, place)
        pooling = self._request.pooling if varies else None
        return self._maker.tap(name, place, place, "mean" if pooling in TOKEN_POOLINGS else pooling)

    def _taps(self, places: list[Place], features: Place) -> list[Tap]:
        survey, references = self._survey, self._references
        for place in places:
            if not survey.rows(place).layout:
                self._maker.tap(survey.name(place), place, place, None)  # It raises, with the cause.
        sources = {place: references.of(place) for place in places or [features]}
        if lost := [survey.name(place) for place, source in sources.items() if source is None]:
            raise ProbeError(
                f"Cannot tell which input {listed(lost)} are computed from, since the data leave torch on the way, "
                "as through NumPy or `item()`. Pass a `forward_fn` that runs one tower, or choose other `layers`."
            )
        used = sorted({source for source in sources.values() if source}, key=survey.trace.moment)
        inputs = sorted(used, key=lambda place: references.is_joined_later(place, used))
        names = {place: input_name(number) for number, place in enumerate(inputs)}
        relus = [p for p in survey.places if p.side == "output" and isinstance(survey.modules[p.site.module], nn.ReLU)]
        relu_sources = [(survey.trace.moment(place), references.of(place)) for place in relus]

        taps = [self._input_tap(name, place) for place, name in names.items()]
        inner = inner_places(survey, places)
        for place in places:
            source = sources[place]
            assert source is not None
            tap = self._maker.tap(survey.name(place), place, source, self._request.pooling)
            before = sum(other == source and moment <= survey.trace.moment(place) for moment, other in relu_sources)
            taps.append(replace(tap, input=names[source], relus=before, is_inner=place in inner))
        return taps

    def _note_pooling(self, taps: list[Tap]) -> None:
        survey, pooling = self._survey, self._request.pooling
        layers = [tap for tap in taps if tap.input is not None]
        decoded = self._decoder_sequences()
        unstated = [tap for tap in layers if tap.token_axis is None or (tap.mask and tap.mask.rule == "all")]
        unmasked = [tap.name for tap in unstated if tap.place in decoded]
        if unmasked and pooling in (None, "auto"):
            text = (
                f"{listed(unmasked)} may have other padding than the encoder's mask shows. Set `mask_fn` or `pooling`."
            )
            self._notes.append(Note(text, is_fault=True))
        fillers = [p.filler for p in self._paddings if p.filler is not None and any(t.mask == p.mask for t in layers)]
        if fillers and not unmasked and pooling != "flatten":
            text = f"Token id {fillers[0]} looks like padding, but nothing marks it so, and it counts as a real token"
            self._notes.append(Note(f"{text}. Say which positions are real with `mask_fn`"))
        maps = [tap.name for tap in layers if tap.token_axis is None and len(survey.value(tap.place).shape) > 3]
        if maps and pooling in ("first_token", "last_token"):
            self._notes.append(Note(f"{listed(maps)} are maps, with no {pooling}, so they are flattened"))
        if self._request.mask_fn is not None and not any(tap.mask and tap.mask.key is None for tap in taps):
            self._notes.append(Note("`mask_fn` is not used: no measured layer has as many positions as its mask", True))

    def _label_use(self, taps: list[Tap]) -> LabelUse:
        survey, trace, use = self._survey, self._survey.trace, LabelUse()
        lengths = {padding.mask.key for padding in self._paddings if padding.mask.rule == "lengths"}
        entries = [trace.value(place) for place in trace.entries if has_weights(survey.modules[place.site.module])]
        entering = {number for value in entries if value is not None for number in value.lineage.fields}
        for key, number in trace.label_fields.items():
            reached = [tap.name for tap in taps if number in survey.value(tap.place).lineage.fields]
            if reached:
                use.reaches[key] = reached[0]
            if number in trace.observed.class_targets:
                use.as_classes.add(key)
            if number in trace.observed.regression_targets:
                use.as_targets.add(key)
            if number in lengths or number in entering:
                use.not_targets.add(key)
            if number in trace.observed.used_as_numbers or number in lengths:
                use.as_numbers.add(key)
            # In `(x, y)`, a model may well be given the labels. In a longer tuple, what it is given are features.
            if isinstance(key, int) and len(trace.fields) > 2 and (reached or number in trace.passed_on):
                use.as_inputs.add(key)
            if any(tap.input is None and survey.value(tap.place).lineage.fields == {number} for tap in taps):
                use.as_inputs.add(key)  # A whole tower runs on it.
        if not trace.observed.has_loss:
            use.outputs = survey.value(survey.places[-1]).lineage.width
        return use

    def _first_state(self) -> dict[tuple[str, str], Any]:
        """A recurrent state is that of other samples, so every batch of the probe starts from this one."""
        carried, modules = set.intersection(*(trace.carried for trace in self._survey.traces)), self._survey.modules
        values = {(name, key): getattr(modules[name], key) for name, key in carried if hasattr(modules[name], key)}
        return {place: map_tensors(value, lambda tensor: tensor.detach().clone()) for place, value in values.items()}

    def _sample_bytes(self, taps: list[Tap]) -> int:
        """A module's input and output are alive together, and often one more tensor of that size."""
        survey = self._survey
        end = max(survey.trace.moment(tap.place) for tap in taps) if survey.caller.is_step else math.inf
        values = [survey.value(place) for place in survey.places if survey.trace.moment(place) <= end]
        return 3 * max(math.prod(value.shape) * value.dtype.itemsize for value in values) // survey.trace.count

    def _after_norms(self, taps: list[Tap]) -> dict[str, int]:
        survey = self._survey
        found: dict[str, int] = {}
        for site, call in survey.trace.calls.items():
            later = [k for k, tap in enumerate(taps) if tap.input and survey.trace.moment(tap.place) >= call.finished]
            if later and isinstance(survey.modules[site.module], nn.modules.batchnorm._BatchNorm):
                found.setdefault(site.module, later[0])
        return found

    def _trained(self) -> list[str]:
        """A module that only runs, as an unused pooler does, is not expected to learn."""
        survey, trace = self._survey, self._survey.trace
        on_path = [call for call in trace.calls.values() if call.top in survey.path.all and call.output is not None]
        bits = trace.in_loss or next((call.output.lineage.modules for call in reversed(on_path) if call.output), 0)
        used = {call.site.module for call in on_path}
        return [name for number, name in enumerate(trace.weighted) if bits >> number & 1 and name in used]

    def _pairs(self, taps: list[Tap]) -> tuple[str, str] | None:
        pairs, widths = self._request.pairs, {tap.name: tap.width for tap in taps}
        if pairs is None:
            return None
        if absent := [name for name in pairs if name not in widths]:
            problem = (
                f"{absent[0]} did not run in {self._survey.caller.description}. Check `pairs`. Views that are joined "
                "into one call need a `forward_fn` that runs them one after the other"
            )
        elif widths[pairs[0]] != widths[pairs[1]]:
            sizes = " and ".join(f"{name} has {widths[name]}" for name in pairs)
            problem = f"partners must have equally many features, but {sizes}. Name the layers after the projections"
        else:
            return pairs
        self._notes.append(Note(f"The quantities of `pairs` are left out: {problem}", is_fault=True))
        return None

    def _tokens(self, taps: list[Tap], features: str) -> TokenPlan:
        request, survey, given = self._request, self._survey, None
        if (label_fn := request.label_fn) is not None:
            with self._runtime.ranks.together(), self._runtime.passes(survey.caller) as run:
                given = [host_copy(run(trial, label_fn, "trial")) for trial in survey.trials]
            given = self._runtime.ranks.broadcast(given)
        named = [tap.name for tap in taps if tap.name in (*self._named, *(request.pairs or ()))]
        return plan_tokens(survey, taps, features, named, given)

    def _hint(self, taps: list[Tap], features: str) -> str:
        try:
            tokens = plan_tokens(self._survey, taps, features, (), None)
        except Exception:  # A suggestion is not worth a measurement.
            return ""
        if tokens.labels is not None:
            return f'{tokens.labels.origin} has a label for each position, which points="tokens" would use'
        return 'points="tokens" measures single tokens in place of whole texts' if tokens.is_text else ""

    def _summary(self, taps: list[Tap]) -> dict[str, str]:
        survey = self._survey
        tops = [call for call in survey.trace.calls.values() if call.is_top and call.top in survey.path.all]
        modules = list(dict.fromkeys(call.site.module or "forward" for call in tops))
        sequences = [tap for tap in taps if tap.token_axis]
        padded = [tap for tap in sequences if tap.mask is None or tap.mask.rule != "all"]
        masks = dict.fromkeys(tap.mask.name if tap.mask else "each sample's size" for tap in padded)
        pooling = self._request.pooling or "auto"
        how = "your function" if callable(pooling) else pooling
        if self._request.reads_tokens:
            how = "none"
        elif pooling == "auto":
            how = "a robust mean over the real positions of sequences, else flattened" if sequences else "flattened"

        def where(place: Place) -> str:
            module = survey.names[place.site] if place.site.module else "the model"
            numbers = sorted(survey.value(place).lineage.fields)
            parts = [survey.trace.field_name(number) for number in numbers if survey.trace.field_names[number]]
            origin = f", from {listed(parts)}" if parts else ""
            return (f"what {module} gets" if place.side == "input" else f"the output of {module}") + origin

        return {
            "call": survey.caller.description + (f", which runs {listed(modules)}" if survey.caller.is_step else ""),
            "layers": ", ".join(tap.name for tap in taps if tap.input is not None),
            "pooling": how + (f"; padding from {', '.join(masks)}" if masks else ""),
            "inputs": "; ".join(f"{tap.name} is {where(tap.place)}" for tap in taps if tap.input is None),
        }

    def plan(self) -> Plan:
        survey, request = self._survey, self._request
        automatic = select_layers(survey, self._decoder_sequences())
        places = self._chosen(automatic)[: 1 if request.first_only else None]
        if request.layers is None:
            self._note_omissions(automatic)
        taps = self._taps(places, automatic.features)
        self._note_pooling(taps)
        self._notes += check_rows(
            self._runtime, survey, taps, request.mask_fn, len(self._probe.counts) == 1 and len(survey.trials) == 1
        )
        features = survey.name(automatic.features) if automatic.features in places else taps[-1].name
        label_use, tokens = self._label_use(taps), self._tokens(taps, features) if request.reads_tokens else None
        hint = "" if request.reads_tokens or request.first_only else self._hint(taps, features)
        if tokens is not None:
            taps, features, self._notes = tokens.taps, tokens.features, self._notes + tokens.notes
        fixed = [tap for tap in taps if tap.input is None and not is_embedding(survey, tap) and not request.first_only]
        return Plan(
            caller=survey.caller,
            taps=[next((tap for tap in taps if tap.input), taps[0])] if request.first_only else taps,
            features=features,
            mask_fn=request.mask_fn,
            label_use=label_use,
            pairs=self._pairs(taps),
            tokens=tokens,
            is_sharded=self._runtime.sharded,
            fixed_inputs=[tap.name for tap in fixed],
            entrances=entrance_taps(survey, self._maker, fixed),
            after_norms=self._after_norms(taps),
            trained=self._trained(),
            has_extra_blocks=request.layers is None and bool(automatic.blocks),
            notes=self._notes,
            summary=self._summary(taps) | {"hint": hint},
            stops_short=stops_short(survey),
            loses_order=any(survey.rows(place).problem == REORDERED for place in automatic.unreadable),
            sample_bytes=self._sample_bytes(taps),
            first_state=self._first_state(),
            talks_to_ranks=survey.trace.observed.talks_to_ranks and not self._runtime.sharded,
        )


def make_plan(runtime: Runtime, probe: Probe, request: Request) -> Plan:
    """Study the model on the probe's trial batches. Every rank takes part, and gets the same plan."""
    return _Planner(runtime, probe, request).plan()
