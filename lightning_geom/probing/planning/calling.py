"""Choosing how to run the model: by `forward_fn`, else by its own step, else by `forward`."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import Tensor

from lightning_geom._errors import NeedsSingleSamples, Note, ProbeError, attempt, first_line, is_out_of_memory
from lightning_geom.probing.options import ForwardFn
from lightning_geom.probing.planning.runner import TrialRunner
from lightning_geom.probing.planning.trials import Trials
from lightning_geom.probing.reading.hooks import Place
from lightning_geom.probing.reading.names import Selector
from lightning_geom.runtime.batches import fields
from lightning_geom.runtime.passes import Caller

# What torch raises for a tensor on the wrong device, and what that becomes if only some ranks raise it.
_DEVICE_ERRORS = (RuntimeError, TypeError, ProbeError)


class _Flaws(NamedTuple):
    """Sort key for the ways to run a model; lower is better."""

    missing_layers: int
    misses_trained_weights: bool
    disturbs_input: bool
    stops_short: bool

    @property
    def of_coverage(self) -> tuple[int, bool]:
        return self.missing_layers, self.misses_trained_weights


def _first_data(trials: Trials) -> Place | None:
    return next(filter(trials.is_data, trials.places_on_path), None)


def _disturbs_input(trials: Trials) -> bool:
    """Return whether the network gets a random or mixed version of each sample."""
    first = _first_data(trials)
    return first is not None and (trials.is_random(first) or trials.rows(first).mixes_samples)


def _misses_trained_weights(trials: Trials) -> bool:
    """Return whether a step runs only teachers, as one does that validates a moving average of the weights."""
    if not trials.caller.is_step or not any(map(trials.is_trained, filter(None, trials.modules))):
        return False
    return not any(trials.is_trained(call.module) for call in trials.calls_on_path)


def _check_readable(trials: Trials) -> None:
    """Raise unless some layer on the network's path has a row for each sample."""
    outputs = [place for place in trials.places_on_path if place.side == "output"] or trials.places_on_path
    if any(trials.rows(place).layout for place in outputs):
        return
    if trials.trace.observed.has_jagged_tensors:
        raise ProbeError("its layers give nested tensors, which cannot be read. Pad them in a `forward_fn`")
    if not outputs:
        raise ProbeError(trials.trace.failure or "it calls no module on the batch's data")
    rows = trials.rows(outputs[0])
    kind = NeedsSingleSamples if rows.is_reordered else ProbeError
    raise kind(f"no layer can be read: at {trials.name(outputs[0])}, {rows.problem}")


@dataclass
class _Search:
    """Tries ways to run the model, and remembers why each one failed. `layers` must run."""

    runner: TrialRunner
    layers: Sequence[Selector]
    failures: dict[str, str] = field(default_factory=dict)
    saw_reordering: bool = False

    def _observe_all_layers(self, caller: Caller) -> Trials:
        trials = self.runner.observe(caller, runs_to_the_end=False)
        if caller.is_step and trials.missing(self.layers):
            return self.runner.observe(caller, runs_to_the_end=True)
        return trials

    def _with_gradients(self, caller: Caller) -> Trials | None:
        """Return the trials with gradients turned on, if the pass then gets through. It may take some itself."""
        with suppress(Exception):  # Also for lack of memory: the outcome without gradients then stands.
            trials = self._observe_all_layers(replace(caller, needs_grad=True))
            return None if trials.stops_short else trials
        return None

    def _observe(self, caller: Caller) -> Trials:
        try:
            trials = self._observe_all_layers(caller)
        except RuntimeError as error:
            if is_out_of_memory(error) or (with_gradients := self._with_gradients(caller)) is None:
                raise
            trials = with_gradients
        if trials.stops_short:
            trials = self._with_gradients(caller) or trials
        _check_readable(trials)
        return trials

    def observe(self, caller: Caller) -> Trials:
        """Run the trials of `caller`, with the whole batch on the model's device unless that fails."""
        try:
            return self._observe(caller)
        except _DEVICE_ERRORS as error:
            if is_out_of_memory(error):
                raise
            for on_host in self.runner.host_choices():
                with suppress(*_DEVICE_ERRORS):
                    return self._observe(replace(caller, on_host=on_host))
            raise

    def working(self, callers: list[Caller]) -> Iterator[Trials]:
        for caller in callers:
            try:
                yield self.observe(caller)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                self.failures[caller.description] = first_line(error)
                self.saw_reordering |= isinstance(error, NeedsSingleSamples)

    def flaws(self, trials: Trials) -> _Flaws:
        missing = len(trials.missing(self.layers))
        return _Flaws(missing, _misses_trained_weights(trials), _disturbs_input(trials), trials.stops_short)

    def best(self, callers: list[Caller]) -> Trials | None:
        """Return the trials of the first caller without flaws, or else of the one with the least grave ones."""
        flawed = []
        for trials in self.working(callers):
            if not any(self.flaws(trials)):
                return trials
            flawed.append(trials)
        return min(flawed, key=self.flaws, default=None)

    def error(self) -> ProbeError:
        tried = "; ".join(f"{way} failed ({cause})" for way, cause in list(self.failures.items())[:3])
        kind = NeedsSingleSamples if self.saw_reordering else ProbeError
        return kind(
            f"Could not run {self.runner.model_name} on the probe: {tried or 'it has no `forward`'}. "
            "Pass `forward_fn=lambda module, batch: ...` that calls the network on one view of the batch."
        )


def _only_adds_noise(step: Trials, forward: Trials) -> bool:
    """Return whether all that the step does to a sample involves random numbers, and `forward` does nothing to it."""
    first = _first_data(step)
    if first is None or first not in forward.places or step.rows(first).mixes_samples:
        return False
    augmented = step.value(first).lineage
    plain = forward.value(first).lineage
    reads_labels = any(forward.value(place).lineage.fields & forward.trace.label_vectors for place in forward.places)
    return augmented.fields == plain.fields and not (augmented.is_processed or plain.is_processed or reads_labels)


def _is_step_without_augmentation(runner: TrialRunner, step: Trials, forward: Trials) -> bool:
    """Return whether `forward` is the step without its random changes or its mixing of samples, and no more."""
    first = _first_data(step)
    if _disturbs_input(forward) or first is None or step.response(first).is_unsteady:
        return False
    if _only_adds_noise(step, forward):
        return True
    with attempt():  # Not every batch can be rebuilt from copies of one sample.
        return runner.agree_on_copies(step, forward)
    return False


def _other_step_notes(search: _Search, own: Caller, chosen: Trials) -> list[Note]:
    """Warn if the data's `own` step failed, and the step that stands in for it changes the samples."""
    first = _first_data(chosen)
    failure = search.failures.get(own.description)
    if failure is None or first is None or not chosen.value(first).lineage.is_processed:
        return []
    text = (
        f"{own.description} failed on the probe ({failure}), so the model is run as {chosen.caller.description}, "
        "which changes the input first. If the two do that differently, pass a `forward_fn` that runs the model as "
        f"{own.description} does"
    )
    return [Note(text)]


def _forward_note(cause: str, forward: Trials) -> Note:
    return Note(
        f"{cause}, so the model is run as {forward.caller.description}. If the step changes the input first, the "
        "numbers are not those of training. A `forward_fn` that runs the model as the step does settles this"
    )


def _holds_only_inputs(batch: Any) -> bool:
    """Return whether a batch is a lone tensor. If the step cannot take that, it was meant for `forward`."""
    return isinstance(batch, Tensor) or len(fields(batch)) == 1


def choose_call(
    runner: TrialRunner, split: str | None, forward_fn: ForwardFn | None, layers: Sequence[Selector]
) -> tuple[Trials, list[Note]]:
    """Return the trials of the best way to run the model, and a warning if that stands in for the data's own step."""
    search = _Search(runner, layers)
    if forward_fn is not None:
        return search.observe(runner.with_forward_fn(forward_fn)), []
    steps = runner.steps(split)
    step = search.best(steps)
    if step is not None and not any(search.flaws(step).of_coverage) and not _disturbs_input(step):
        return step, _other_step_notes(search, steps[0], step)

    forward = next(search.working(runner.forward_callers()), None)
    if step is None:
        if forward is None:
            raise search.error()
        if not steps or _holds_only_inputs(runner.probe.trials[0].data):
            return forward, []
        own = steps[0].description
        return forward, [_forward_note(f"{own} failed on the probe ({search.failures[own]})", forward)]
    if forward is not None and search.flaws(forward).of_coverage < search.flaws(step).of_coverage:
        return forward, [_forward_note(f"{step.caller.description} does not run the layers to be measured", forward)]
    if forward is not None and _disturbs_input(step) and _is_step_without_augmentation(runner, step, forward):
        return forward, []
    return step, _other_step_notes(search, steps[0], step)
