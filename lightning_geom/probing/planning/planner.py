"""Making a `Plan`: the call, then the padding, then the layers, then the labels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from torch import nn

from lightning_geom._errors import NeedsSingleSamples, Note, ProbeError, counted, listed
from lightning_geom.probing.options import ReadingOptions
from lightning_geom.probing.planning import messages, network
from lightning_geom.probing.planning.calling import choose_call
from lightning_geom.probing.planning.checks import check_restorable, check_rows
from lightning_geom.probing.planning.features import decoder_start
from lightning_geom.probing.planning.inputs import InputFinder
from lightning_geom.probing.planning.label_use import find_label_use
from lightning_geom.probing.planning.observations import observe
from lightning_geom.probing.planning.output_plan import plan_output
from lightning_geom.probing.planning.padding import Padding, find_paddings, occurs_among_tokens
from lightning_geom.probing.planning.runner import TrialRunner
from lightning_geom.probing.planning.selection import Selection, inner_places, select_layers, spread_to_features
from lightning_geom.probing.planning.specs import SpecBuilder, readable_layout
from lightning_geom.probing.planning.token_plan import PlannedTokens, plan_tokens
from lightning_geom.probing.planning.trials import Trials
from lightning_geom.probing.reading.hooks import Place
from lightning_geom.probing.reading.layer_spec import LayerSpec
from lightning_geom.probing.reading.masks import read_mask_fn
from lightning_geom.probing.reading.names import OneLayer, Selector, SpreadLayers, input_name, is_input_name
from lightning_geom.probing.reading.output import OutputSpec
from lightning_geom.probing.reading.plan import Observed, Plan
from lightning_geom.probing.reading.pooling import TOKEN_POOLINGS, Pooling


class Planned(NamedTuple):
    """A plan, its warnings, and what another attempt could improve.

    Attributes:
        step_fails: Whether the step failed before some or all of its modules had run.
        loses_order: Whether layers are left out because the model reorders its samples.
        has_extra_blocks: Whether it has blocks that can be dropped to save memory.
    """

    plan: Plan
    notes: list[Note]
    step_fails: bool
    loses_order: bool
    has_extra_blocks: bool


def _shown_name(selector: Selector) -> object:
    return selector.name if isinstance(selector, OneLayer) else selector


def _module_selectors(selectors: Sequence[Selector | None]) -> list[Selector]:
    """Return the selectors that must match a module, and so not those of an input or of the features."""
    present = [selector for selector in selectors if selector is not None and not isinstance(selector, SpreadLayers)]
    return [each for each in present if _shown_name(each) is not None and not is_input_name(_shown_name(each))]


def _decoder_sequences(trials: Trials, paddings: list[Padding]) -> set[Place]:
    """Return the sequences in a padded encoder's decoder. They have padding of their own, which is often not stated."""
    start = decoder_start(list(trials.trace.calls.values()))
    is_padded = any(padding.mask.marks_padding and padding.entries != frozenset() for padding in paddings)
    if start is None or not is_padded:
        return set()
    later = [place for place in trials.places if trials.trace.time_of(place) > start]
    return {place for place in later if len(trials.value(place).shape) == 3}


@dataclass
class _Planner:
    runner: TrialRunner
    options: ReadingOptions
    trials: Trials
    notes: list[Note]

    def __post_init__(self) -> None:
        mask_fn = self.options.mask_fn
        given_masks = None if mask_fn is None else self.runner.apply(self.trials, partial(read_mask_fn, mask_fn))
        self._paddings = find_paddings(self.trials, given_masks)
        for number, padding in enumerate(self._paddings):
            # A trial sample may have been picked because it ends in repeats, which any id can do by chance.
            token = padding.unmarked_id
            if token is not None and occurs_among_tokens(self.runner.probe.example.load(), token):
                self._paddings[number] = replace(padding, unmarked_id=None)
        longest = max((shape[0] for shape in self.runner.probe.shapes if shape), default=0)
        self._builder = SpecBuilder(self.trials, self._paddings, self.runner.device, longest)
        self._inputs = InputFinder(self.trials)
        self._named = _module_selectors([*(self.options.selectors or ()), self.options.required_layer])

    def _places(self, automatic: Selection, with_extra_blocks: bool) -> list[Place]:
        """Return the layers to measure, in execution order."""
        trials, options = self.trials, self.options
        places = []
        if options.selectors is None:
            places += automatic.places + (automatic.extra_blocks if with_extra_blocks else [])
        elif OneLayer() in options.selectors:
            places.append(automatic.features)
        for selector in options.selectors or ():
            if isinstance(selector, SpreadLayers):
                places += spread_to_features(trials, automatic, selector.count)
        for name in options.pairs or ():
            places += trials.select(OneLayer(name))
        for selector in self._named:
            found = trials.select(selector)
            places += found
            if found:
                continue
            text = (
                f"Layer {_shown_name(selector)!r} did not run in {trials.caller.description}. "
                "Check `layers` or `forward_fn`."
            )
            if selector == options.required_layer or (selector == self._named[-1] and not places):
                raise ProbeError(text)
            self.notes.append(Note(text, is_fault=True))
        return sorted(set(places), key=trials.trace.time_of)

    def _check_readable(self, place: Place) -> None:
        name = self.trials.name(place)
        readable_layout(self.trials, place, name)
        if self.trials.value(place).is_placeholder:
            raise NeedsSingleSamples(
                f"Running {counted(self.trials.trace.count, 'sample')} up to {name} would need more than the "
                f"{self.runner.max_bytes / 2**30:.3g} GiB that are allowed and free. Name `layers` that come earlier, "
                "or raise `max_memory_gib`."
            )

    @property
    def _pooling(self) -> Pooling:
        """The user's choice. Without one, maps are averaged if the images come as a list, in several sizes."""
        is_automatic = self.options.pooling in (None, "auto") and self.options.points == "samples"
        return "spatial_mean" if is_automatic and self.runner.probe.has_images_of_mixed_sizes else self.options.pooling

    def _input_spec(self, name: str, place: Place) -> LayerSpec:
        """Return an input's spec. It keeps all that it holds, unless its size varies and it must be pooled."""
        size_varies = len(self.runner.probe.shapes) > 1 and not self._builder.is_sequence(place, place)
        pooling = self._pooling if size_varies else None
        return self._builder.build(name, place, place, "mean" if pooling in TOKEN_POOLINGS else pooling)

    def _sources(self, places: list[Place]) -> dict[Place, Place]:
        """Return the input that each place is computed from."""
        sources = {place: source for place in places if (source := self._inputs.input_of(place)) is not None}
        if lost := [self.trials.name(place) for place in places if place not in sources]:
            raise ProbeError(
                f"Cannot tell which input {listed(lost)} are computed from, since the data leave torch on the way, "
                "as through NumPy or `item()`. Pass a `forward_fn` that runs one tower, or choose other `layers`."
            )
        return sources

    def _specs(self, places: list[Place], features: Place) -> list[LayerSpec]:
        """Return the specs of the inputs of `places`, and then their own. With no places, those of the main input."""
        trials = self.trials
        time_of = trials.trace.time_of
        for place in places:
            self._check_readable(place)
        sources = self._sources(places or [features])
        used = sorted(set(sources.values()), key=time_of)
        inputs = sorted(used, key=lambda place: self._inputs.is_joined_later(place, used))
        input_names = {place: input_name(number) for number, place in enumerate(inputs)}
        relus = [p for p in trials.places if p.side == "output" and isinstance(trials.module_at(p), nn.ReLU)]
        relu_inputs = {relu: self._inputs.input_of(relu) for relu in relus}
        inner = inner_places(trials, places)

        specs = [self._input_spec(name, place) for place, name in input_names.items()]
        for place in places:
            source = sources[place]
            spec = self._builder.build(trials.name(place), place, source, self._pooling)
            earlier = sum(relu_inputs[relu] == source and time_of(relu) <= time_of(place) for relu in relus)
            specs.append(replace(spec, input=input_names[source], relus=earlier, is_inner=place in inner))
        return specs

    def _checked_pairs(self, layers: Sequence[LayerSpec]) -> tuple[str, str] | None:
        if (pairs := self.options.pairs) is None:
            return None
        widths = {layer.name: layer.width for layer in layers}
        if absent := [name for name in pairs if name not in widths]:
            problem = (
                f"{absent[0]} did not run in {self.trials.caller.description}. Check `pairs`. Views that are joined "
                "into one call need a `forward_fn` that runs them one after the other"
            )
        elif widths[pairs[0]] != widths[pairs[1]]:
            sizes = " and ".join(f"{name} has {widths[name]}" for name in pairs)
            problem = f"partners must have equally many features, but {sizes}. Name the layers after the projections"
        else:
            return pairs[0], pairs[1]
        self.notes.append(Note(f"The quantities of `pairs` are left out: {problem}", is_fault=True))
        return None

    def _plan_tokens(self, layers: list[LayerSpec], features: str) -> PlannedTokens:
        given_labels = None
        if (label_fn := self.options.label_fn) is not None:
            given_labels = self.runner.apply(self.trials, lambda batch, _: label_fn(batch))
        named = [*map(_shown_name, self._named), *(self.options.pairs or ())]
        required = [layer.name for layer in layers if layer.name in named]
        experiment = partial(self.runner.response_to_top_right, self.trials)
        return plan_tokens(self.trials, layers, features, required, given_labels, experiment)

    def plan(self, with_extra_blocks: bool) -> Planned:
        runner, options, trials = self.runner, self.options, self.trials
        has_stand_in = bool(self.notes)  # So far, the only warning is that another call stands in for the step.
        in_decoder = _decoder_sequences(trials, self._paddings)
        automatic = select_layers(trials, in_decoder, runner.probe.label_width)
        places = self._places(automatic, with_extra_blocks)
        if options.selectors is None:
            self.notes += messages.omission_notes(trials, automatic)
        layers = self._specs(places, automatic.features)
        has_mask_fn = options.mask_fn is not None
        self.notes += messages.pooling_notes(trials, layers, self._paddings, in_decoder, self._pooling, has_mask_fn)
        self.notes += check_rows(runner, trials, layers, options.mask_fn)
        self.notes += check_restorable(runner, trials)
        features = trials.name(automatic.features) if automatic.features in places else layers[-1].name
        label_use = find_label_use(trials, layers, self._paddings)

        tokens = None
        hint = ""
        if options.points == "tokens":
            tokens, layers, features, token_notes = self._plan_tokens(layers, features)
            self.notes += token_notes
        else:
            hint = messages.token_hint(trials, layers, features)
        raw_inputs = network.raw_inputs(trials, layers)
        output = plan_output(trials, layers)
        observations: Observed = {}
        if options.looks_for_mistakes:
            observations, failures = observe(runner, trials)
            self.notes += failures
            if isinstance(output, OutputSpec):
                observations["output"] = {"layer": output.layer}
        plan = Plan(
            caller=replace(trials.caller, calls_vary=any(map(trials.follows_side_call, places))),
            layers=tuple(layers),
            stand_ins={name: module for name, module in trials.modules.items() if name not in runner.modules},
            features=features,
            mask_fn=options.mask_fn,
            label_use=label_use,
            pairs=self._checked_pairs(layers),
            tokens=tokens,
            output=output,
            observations=observations,
            raw_inputs=tuple(layer.name for layer in raw_inputs),
            first_weight_inputs=tuple(network.first_weight_inputs(trials, self._builder, raw_inputs)),
            batch_norms=network.batch_norms(trials, layers),
            trained_modules=tuple(network.trained_modules(trials)),
            initial_state=runner.initial_state(trials),
            sample_bytes=network.sample_bytes(trials, layers, output),
            is_sharded=runner.is_sharded,
            uses_collectives=trials.trace.observed.uses_collectives and not runner.is_sharded,
            depends_on_batches=any(trials.rows(x.place).mixes_samples or trials.is_random(x.place) for x in layers),
            summary={
                "model": messages.describe_call(trials),
                "layers": ", ".join(layer.name for layer in layers if not layer.is_input),
                "pooling": messages.describe_pooling(layers, self._pooling, reads_tokens=tokens is not None),
                "inputs": messages.describe_inputs(trials, layers),
                "hint": hint,
            },
        )
        return Planned(
            plan,
            self.notes,
            step_fails=trials.stops_short or has_stand_in,
            loses_order=any(trials.rows(place).is_reordered for place in automatic.unreadable),
            has_extra_blocks=with_extra_blocks and options.selectors is None and bool(automatic.extra_blocks),
        )


def make_plan(runner: TrialRunner, options: ReadingOptions, split: str | None, with_extra_blocks: bool) -> Planned:
    """Study the model on the probe's trial batches. Every rank must call it, and all get the same plan.

    `split` says whether the data are those for training, validation or testing, if that is known.
    """
    needed = _module_selectors([*(options.selectors or ()), options.required_layer, *(options.pairs or ())])
    trials, notes = choose_call(runner, split, options.forward_fn, needed)
    return _Planner(runner, options, trials, notes).plan(with_extra_blocks)
