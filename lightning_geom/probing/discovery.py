"""Trying the ways of calling a model on the trial batches, until one works."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch

from lightning_geom._errors import ProbeError, describe
from lightning_geom.probing.calling import Caller, ForwardFn, direct, forward_callers
from lightning_geom.probing.names import Selector
from lightning_geom.probing.randomness import reseed
from lightning_geom.probing.runtime import Runtime
from lightning_geom.probing.sources import Batch
from lightning_geom.probing.step_source import prepares_input
from lightning_geom.probing.stepping import own_steps, step_caller
from lightning_geom.probing.tracing import Trace, trace
from lightning_geom.probing.weights import scratch_weights

T = TypeVar("T")


def _attempt(runtime: Runtime, trial: Batch, work: Callable[[Any], T], runs_step: bool, seed: int = 0) -> T:
    guard = scratch_weights(runtime.model, runtime.sharded) if runs_step else nullcontext()
    with runtime.together(), runtime.undisturbed(), guard:
        reseed(runtime.device, "trial", seed)
        batch = runtime.transfer(trial.load())
        return runtime.run(lambda: work(batch))


def _trace_trials(runtime: Runtime, trials: list[Batch], caller: Caller) -> list[Trace]:
    return [
        _attempt(runtime, trial, partial(trace, runtime.model, caller, count=trial.count), caller.runs_step)
        for trial in trials
    ]


def _augments(runtime: Runtime, trial: Batch, caller: Caller, seen: Trace) -> bool:
    """Whether the model's input changes with the seed."""
    again = _attempt(runtime, trial, partial(trace, runtime.model, caller, count=trial.count), True, seed=1)
    first, second = (min(each.calls.values(), key=lambda call: call.started).input for each in (seen, again))
    return runtime.broadcast(first != second)


def find_caller(
    runtime: Runtime, trials: list[Batch], forward_fn: ForwardFn | None, layers: Sequence[Selector]
) -> tuple[Caller, list[Trace]]:
    """The first way of calling the model that works, with a trace of each trial batch."""
    model = runtime.model
    if forward_fn is not None:
        caller = direct(partial(forward_fn, model), "`forward_fn`")
        return caller, _trace_trials(runtime, trials, caller)

    def ways() -> Iterator[tuple[str, Callable[[], Caller]]]:
        with runtime.together(), runtime.undisturbed():
            callers = list(forward_callers(model, runtime.transfer(trials[0].load())))
        steps = own_steps(model)
        if steps and prepares_input(model, steps[0]):
            callers = [None, *filter(None, callers)]
        for known in callers:
            if known is not None:
                yield known.description, partial(replace, known)
                continue
            for step in steps:
                yield step, partial(_attempt, runtime, trials[-1], partial(step_caller, model, step, layers), True)

    failures, fallback = {}, None
    for description, make in ways():
        try:
            caller = make()
            traces = _trace_trials(runtime, trials, caller)
            # A step that augments may mix samples or hide their class, so a plain `forward` is the better choice.
            if not (caller.runs_step and _augments(runtime, trials[0], caller, traces[0])):
                return caller, traces
            fallback = fallback or (caller, traces)
        except Exception as error:
            if "out of memory" in str(error) or isinstance(error, MemoryError | torch.OutOfMemoryError):
                raise
            failures[description] = describe(error).splitlines()[0]
    if fallback is not None:
        return fallback
    tried = "; ".join(f"{way} failed ({cause})" for way, cause in list(failures.items())[:3])
    hint = " Gradients are off while measuring; `torch.enable_grad()` inside it turns them on."
    raise ProbeError(
        f"Could not run {type(model).__name__} on the probe: {tried or 'it has no `forward`'}. "
        f"Pass `forward_fn=lambda module, batch: ...`.{hint if 'grad' in tried else ''}"
    )
