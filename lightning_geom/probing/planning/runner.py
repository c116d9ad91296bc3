"""Running the trials: all of planning that calls the model or talks to other ranks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_geom._errors import ProbeError, attempt, first_line, is_out_of_memory
from lightning_geom.probing.planning import loss_experiments, perturbation, teachers
from lightning_geom.probing.planning.activations import stand_ins
from lightning_geom.probing.planning.convention import forward_callers
from lightning_geom.probing.planning.inspector import Ownership
from lightning_geom.probing.planning.trace import Response, Trace
from lightning_geom.probing.planning.tracer import Tracer
from lightning_geom.probing.planning.trials import Trials
from lightning_geom.probing.reading.hooks import CallId, Place
from lightning_geom.probing.reading.layer_spec import LayerSpec
from lightning_geom.probing.reading.masks import MaskFn
from lightning_geom.probing.reading.names import layer_modules
from lightning_geom.probing.reading.taps import Operation
from lightning_geom.probing.reading.tokens import Grid
from lightning_geom.probing.samples.probe import Probe
from lightning_geom.runtime.batches import Batch, host_copy, map_tensors, select
from lightning_geom.runtime.passes import TRIAL_SEED, Caller, RunPass, Runtime
from lightning_geom.runtime.state.allocation import AllocationLimit
from lightning_geom.runtime.state.unrestorable import ChangeWatcher, unrestorable_attributes

# A row depends on its padding if other padding moves it by this fraction of the spread between samples.
_NOTICEABLE = 0.05


class TrialRunner:
    """Runs the model on the probe's trial batches, and nothing else in planning does.

    Every rank must call the same methods in the same order. Each returns the same result on all ranks, or raises the
    same error on all, so that code which decides from the results keeps the ranks in step.

    Args:
        max_bytes: The memory that a trial pass may take.
    """

    def __init__(self, runtime: Runtime, probe: Probe, max_bytes: float) -> None:
        self._runtime = runtime
        self._ranks = runtime.ranks
        self._limit = AllocationLimit(max_bytes)
        self.probe = probe
        self.max_bytes = max_bytes
        self.modules = layer_modules(runtime.model)
        self.model_name = type(runtime.model).__name__
        self.device = runtime.device
        self.is_sharded = runtime.sharded

    @contextmanager
    def _passes(self, caller: Caller) -> Iterator[RunPass]:
        with self._ranks.together(), self._runtime.passes(caller, self._limit) as run:
            yield run

    def steps(self, split: str | None) -> list[Caller]:
        return self._runtime.steps(split)

    def with_forward_fn(self, forward_fn: Callable[[Any, Any], Any]) -> Caller:
        return Caller(partial(forward_fn, self._runtime.model), "`forward_fn`", may_skip_root=True)

    def forward_callers(self) -> list[Caller]:
        """Return the conventional ways to hand a batch to `forward`, once the transfer hooks have run on it."""
        with self._passes(Caller(self._runtime.model, "forward")) as run:
            return run(self.probe.trials[0], partial(forward_callers, self._runtime.model), TRIAL_SEED)

    def host_choices(self) -> list[frozenset[int]]:
        return self._runtime.host_choices(self.probe.trials[0])

    def _trace(
        self,
        run: RunPass,
        caller: Caller,
        batch: Batch,
        runs_to_the_end: bool,
        modules: dict[str, nn.Module] | None = None,
        after: Callable[[], None] | None = None,
    ) -> Trace:
        """Trace one batch on all ranks, and return the first rank's trace. `after` runs before state is restored.

        `modules` include the stand-ins for activations that are written as functions. Without them, it looks for those.
        """
        tracers: list[Tracer] = []
        model = self._runtime.model
        ownership = None if self.is_sharded else Ownership(model, self.modules, self._runtime.optimised_parameters())

        def work(data: Any) -> None:
            watched = modules or self.modules
            tracers.append(Tracer(watched, caller, batch.count, runs_to_the_end, self._limit, ownership, not modules))
            try:
                tracers[0].run(data)
            finally:
                if after is not None:
                    after()

        failure = None
        try:
            with self._ranks.together():
                run(batch, work, TRIAL_SEED)
        except Exception as error:
            is_tolerable = bool(tracers) and tracers[0].is_between_modules and not is_out_of_memory(error)
            if not all(self._ranks.gather(is_tolerable)):
                raise
            failure = first_line(error)
        return self._ranks.broadcast(tracers[0].trace(failure))

    def _responses(
        self, run: RunPass, caller: Caller, modules: Mapping[str, nn.Module], batch: Batch, traces: list[Trace]
    ) -> dict[Place, Response]:
        """Return how each tensor of the last trace, which is that of `batch`, responds to changes."""
        trace = traces[-1]
        summarise = partial(perturbation.summarise, modules, caller, trace)

        def with_change(sample: int, data: Any) -> perturbation.Summaries:
            perturbation.change_sample(data, traces, sample)
            return summarise(data)

        base = run(batch, summarise, TRIAL_SEED)
        reseeded = run(batch, summarise, "another seed")
        if perturbation.makes_other_calls(base, reseeded):  # Then the two show different things.
            reseeded = base
        changed = {}
        for sample in sorted({0, batch.count // 2, batch.count - 1}):
            # The model may reject the changed sample, which only leaves less evidence.
            with attempt(), self._ranks.together():
                changed[sample] = run(batch, partial(with_change, sample), TRIAL_SEED)
        responses = self._ranks.broadcast(perturbation.compare(trace, base, reseeded, changed))
        if any(response.is_random for response in responses.values()):
            repeated = perturbation.compare(trace, base, run(batch, summarise, TRIAL_SEED), {})
            for place, response in self._ranks.broadcast(repeated).items():
                responses[place].is_unsteady = response.is_random
        return responses

    @cached_property
    def _teachers_in_training(self) -> set[str]:
        """The modules that `training_step` shows to be teachers. It is run only if some sub-network has a twin."""
        training = [caller for caller in self.steps("train") if caller.is_training_step]
        if not training or not self._ranks.broadcast(bool(teachers.twins(self.modules))):
            return set()
        with attempt():  # Training may need other batches than the probe has.
            with self._passes(training[0]) as run:
                trace = self._trace(run, training[0], self.probe.trials[0], False, self.modules)
            idle = (
                teachers.idle_twins(trace, self.modules) if trace.failure is None or trace.observed.has_loss else set()
            )
            return self._ranks.broadcast(teachers.modules_without_gradient(trace) | idle)
        return set()

    def observe(self, caller: Caller, runs_to_the_end: bool) -> Trials:
        """Trace `caller` on each trial batch, and then change the samples of the largest."""
        batches = sorted(self.probe.planning_batches, key=lambda batch: batch.count)
        with self._passes(caller) as run:
            traces = [self._trace(run, caller, batches[0], runs_to_the_end)]
            modules = self.modules | stand_ins(traces[0].activations, self.modules)
            if traces[0].activations:
                traces = []
            traces += [self._trace(run, caller, batch, runs_to_the_end, modules) for batch in batches[len(traces) :]]
            if not traces[-1].calls:
                raise ProbeError("it calls no module that can be watched")
            if traces[-1].observed.sorts_samples and self.probe.example.count > batches[-1].count:
                # A few samples may be in order by chance.
                batches.append(self.probe.example)
                traces.append(self._trace(run, caller, batches[-1], runs_to_the_end, modules))
            responses = self._responses(run, caller, modules, batches[-1], traces)
        known_teachers = teachers.modules_without_gradient(traces[-1])
        if caller.is_step:
            known_teachers |= self._teachers_in_training
        return Trials(caller, modules, tuple(batches), tuple(traces), responses, known_teachers, runs_to_the_end)

    def apply(self, trials: Trials, function: Callable[[Any, int], Any]) -> list[Any]:
        """Return `function(batch, count)` of each trial batch after its transfer hooks, in host memory."""
        with self._passes(trials.caller) as run:
            results = [run(batch, partial(_call, function, batch.count), TRIAL_SEED) for batch in trials.batches]
            return self._ranks.broadcast([host_copy(result) for result in results])

    def agree_on_copies(self, first: Trials, second: Trials) -> bool:
        """Return whether two callers give the same tensors on copies of one sample, which mixing cannot change."""
        batch = first.batches[-1]
        with self._ranks.together():
            copies = replace(batch, data=select(batch.load(), batch.count, [0] * batch.count), rows=None)
        results = []
        for trials in (first, second):
            with self._passes(trials.caller) as run:
                results.append(
                    run(
                        copies, partial(perturbation.summarise, trials.modules, trials.caller, trials.trace), TRIAL_SEED
                    )
                )
        ours, theirs = results
        shared = [(place, value) for place in ours if place in theirs and (value := first.trace.value(place))]
        are_alike = not any(perturbation.differs(ours[place], theirs[place], value.dtype) for place, value in shared)
        return self._ranks.broadcast(bool(shared) and are_alike)

    def summaries_of(
        self, trials: Trials, make_batches: Callable[[Batch], list[Batch]]
    ) -> list[perturbation.Summaries]:
        """Return a summary of each tensor, for each of the batches that are made from the probe's first."""
        summarise = partial(perturbation.summarise, trials.modules, trials.caller, trials.trace)
        with self._ranks.together():
            batches = self._ranks.broadcast(make_batches(self.probe.example))
        with self._passes(trials.caller) as run:
            return self._ranks.broadcast([host_copy(run(batch, summarise, TRIAL_SEED)) for batch in batches])

    def response_to_top_right(self, trials: Trials, source: LayerSpec, grid: Grid) -> dict[Place, Response]:
        """Return how each tensor responds when the top right part of each image at the input `source` changes."""
        trace = trials.trace
        summarise = partial(perturbation.summarise, trials.modules, trials.caller, trace)

        def edit(place: Place, tensor: Tensor) -> None:
            if place == source.place:
                samples_first = source.layout.arrange(tensor, trace.count, ())[0]
                perturbation.change_top_right(grid.arrange(samples_first), grid.rank)

        with self._passes(trials.caller) as run:
            base = run(trials.batches[-1], summarise, TRIAL_SEED)
            changed = run(trials.batches[-1], partial(summarise, edit=edit), TRIAL_SEED)
            return self._ranks.broadcast(perturbation.compare(trace, base, base, {0: changed}))

    def training_trials(self) -> Trials | None:
        """Return the trials of `training_step`, unless it fails or could change state that cannot be restored."""
        training = [caller for caller in self.steps("train") if caller.is_training_step]
        if not training or any(self._ranks.gather(bool(unrestorable_attributes(self.modules)))):
            return None
        # Training may need other batches than the probe has, or more memory. Its loss is then not checked.
        with suppress(Exception):
            return self.observe(training[0], runs_to_the_end=False)
        return None

    def extents_at_loss(self, trials: Trials, head: CallId, entrance: Operation) -> list[loss_experiments.Extent]:
        """Return what reaches `entrance` when `head` gives large values, and when it gives their negatives."""
        experiment = partial(loss_experiments.extent_at_loss, trials.modules, trials.caller, head, entrance)
        with self._passes(trials.caller) as run:
            found = [run(trials.batches[0], partial(experiment, sign), TRIAL_SEED) for sign in (1, -1)]
            return self._ranks.broadcast([extent for extent in found if extent is not None])

    def before_and_after(self, trials: Trials, place: Place, change: loss_experiments.TokenChange) -> list[Tensor]:
        """Return the tensor at `place` for the largest trial batch, without and with `change`."""
        experiment = partial(loss_experiments.tensor_at, trials.modules, trials.caller, trials.trace, place)
        with self._passes(trials.caller) as run:
            return self._ranks.broadcast(
                [run(trials.batches[-1], partial(experiment, each), TRIAL_SEED) for each in (None, change)]
            )

    def layers_moved_by_padding(self, trials: Trials, layers: Sequence[LayerSpec], mask_fn: MaskFn | None) -> list[str]:
        """Return the names of the layers whose rows change when the padding of the inputs does."""
        convolves = any(trials.value(layer.place).lineage.channels_first for layer in layers)
        moved = []
        with self._passes(trials.caller) as run:
            for batch in reversed(trials.batches):
                plain = perturbation.PaddingReader(trials.modules, layers, batch.count, {}, convolves)
                run(batch, partial(plain.read, trials.caller, mask_fn), TRIAL_SEED)
                if self._ranks.broadcast(all(bool(real.all()) for real in plain.masks.values())):
                    continue
                noisy = perturbation.PaddingReader(trials.modules, layers, batch.count, plain.masks, convolves)
                run(batch, partial(noisy.read, trials.caller, mask_fn), TRIAL_SEED)
                # A model that finds the padding by its values now finds none, and so shows nothing.
                if all(mask in noisy.masks and real.equal(noisy.masks[mask]) for mask, real in plain.masks.items()):
                    moved = [name for name, rows in plain.rows.items() if _has_moved(rows, noisy.rows[name])]
                break
        return self._ranks.broadcast(moved)

    def unrestorable_changes(self, trials: Trials) -> dict[str, str]:
        """Return the path and the class of each attribute that one more trial changes and that cannot be restored.

        Earlier trials have run, so a change that happens once, as when a tokenizer takes its settings, is not seen.
        """
        attributes = unrestorable_attributes(self.modules)
        if not any(self._ranks.gather(bool(attributes))):
            return {}
        changed: list[str] = []
        with self._passes(trials.caller) as run:
            watcher = ChangeWatcher(attributes)
            trace = partial(self._trace, run, trials.caller, trials.batches[0], trials.ran_to_the_end, self.modules)
            trace(lambda: changed.extend(watcher.changed()))
        own = {path: type(attributes[path]).__name__ for path in changed}
        return {path: kind for found in self._ranks.gather(own) for path, kind in found.items()}

    def initial_state(self, trials: Trials) -> dict[tuple[str, str], Any]:
        """Return a copy of the first rank's recurrent state, from which every batch of the probe will start."""
        carried = frozenset.intersection(*(trace.carried_state for trace in trials.traces))
        state = {}
        for name, attribute in carried:
            if hasattr(self.modules[name], attribute):
                state[name, attribute] = map_tensors(getattr(self.modules[name], attribute), _detached_copy)
        return self._ranks.broadcast(state)


def _call(function: Callable[[Any, int], Any], count: int, batch: Any) -> Any:
    return function(batch, count)


def _detached_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


def _has_moved(rows: Tensor, other: Tensor) -> bool:
    spread = torch.linalg.norm(rows - rows.mean(0) if len(rows) > 1 else rows)
    return bool((other - rows).norm() > _NOTICEABLE * spread + 1e-3 * rows.norm())
