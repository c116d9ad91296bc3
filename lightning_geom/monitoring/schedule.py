"""When to measure: at fixed intervals, within a budget of time, or by default as the length of the run suggests."""

import math

from lightning_geom.monitoring.loop import Loop, Progress
from lightning_geom.monitoring.options import MonitorOptions
from lightning_geom.runtime.devices import Clock
from lightning_geom.runtime.ranks.group import Ranks
from lightning_geom.storage.checkpoint import RunState

# By default, every epoch is measured. A first epoch of more steps than this is also measured at growing distances.
_LONG_EPOCH = 200
_EARLIEST_STEP = 100
_STEP_GROWTH = 3
# After this many epochs, those with fewer samples than as many probes are measured at growing distances.
_DENSE_EPOCHS = 20
_EPOCH_GROWTH = 1.3
# Up to a third of the measurements, and at most this many, go to the doubling steps at the start.
_DOUBLINGS = 8
# Where the end is not known, the run is taken to last for this many more measurements.
_HORIZON = 12
_FOR_THE_END = 1.5  # In measurements: the last one, and the report.


class Budget:
    """Decides when to measure, by the first rank's clock. Ranks talk at each measurement and each doubling of the step.

    Args:
        fraction: Of the training time.
        last_step: Where the run is expected to end. It may be infinite.
    """

    def __init__(self, fraction: float, first_step: int, last_step: float, clock: Clock, ranks: Ranks) -> None:
        self._fraction = fraction
        self._first_step = first_step
        self._last_step = last_step
        self._clock = clock
        self._ranks = ranks
        self._next_decision = first_step + 1
        self._measured_at = first_step
        self._was_ever_due = False
        self._cost = 0.0  # In seconds, of the last measurement without its set-up.
        self._recurring_so_far = 0.0
        self._uncharged = 0.0  # The first measurement is taken whatever the budget.

    def has_measured(self, step: int) -> None:
        """Take note of a measurement, whose time is the estimate for the next."""
        recurring = self._clock.seconds - self._clock.set_up
        self._cost = recurring - self._recurring_so_far
        self._recurring_so_far = recurring
        self._uncharged = self._uncharged or self._clock.seconds
        self._measured_at = step

    def _gap(self, step: int) -> float:
        """Return how many steps are to lie between the last measurement and the next."""
        so_far = self._measured_at - self._first_step
        step_seconds = (self._clock.elapsed - self._clock.seconds) / (step - self._first_step)
        if self._cost == 0 or step_seconds <= 0:  # Nothing has been measured yet, as after a resume.
            return so_far
        last = self._last_step
        if not step < last < math.inf:
            last = step + _HORIZON * self._cost / (self._fraction * step_seconds)
        allowed = self._fraction * step_seconds * (last - self._first_step) - (self._clock.seconds - self._uncharged)
        count = allowed / self._cost - _FOR_THE_END
        if count < 1:
            return math.inf
        even = (last - self._measured_at) / (count + 1)
        return min(even, max(so_far, even / 2 ** min(_DOUBLINGS, count // 3)))

    def due(self, step: int) -> bool:
        """Return whether to measure now. Every rank must call it at the same steps."""
        if step < self._next_decision:
            return False
        gap = max(1, self._gap(step))
        is_due = step - self._measured_at >= gap
        if is_due:
            self._measured_at = step  # Also if that measurement fails, the next is not to follow at once.
            following = step + 1  # Its cost is known only after it.
        else:
            following = math.ceil(min(self._measured_at + gap, 2 * step - self._first_step))
        self._next_decision, is_due_on_first_rank = self._ranks.first_numbers(following, is_due)
        self._was_ever_due |= bool(is_due_on_first_rank)
        return bool(is_due_on_first_rank)

    @property
    def complaint(self) -> str:
        """A line for the end of a run in which the budget allowed nothing, or else ""."""
        if self._was_ever_due:
            return ""
        return (
            f"`budget={self._fraction:g}` had no room for a measurement of {self._cost:.2g} s. The first and the last "
            "are taken regardless. For more, raise it or lower `probe_size`."
        )


def _next_early_step(after: int, epoch_steps: float) -> float:
    """Return the next step within the first epoch that is measured by default, or infinity."""
    step = int(min(_EARLIEST_STEP, epoch_steps / 8))
    while 0 < step <= after:
        step *= _STEP_GROWTH
    # One that came shortly before the epoch's own would add little.
    return step if epoch_steps > _LONG_EPOCH and step < 0.75 * epoch_steps else math.inf


def _is_sparse_epoch(number: int) -> bool:
    """Return whether the epoch with this number, from 1, is measured by default in a run of short epochs."""
    measured = _DENSE_EPOCHS
    while measured < number:
        measured = math.ceil(measured * _EPOCH_GROWTH)
    return number <= _DENSE_EPOCHS or number == measured


class Schedule:
    """Says at which steps of a fit to measure, besides its first and its last. Every rank must make the same calls."""

    def __init__(self, options: MonitorOptions, loop: Loop, state: RunState, first_step: int, clock: Clock) -> None:
        self._options = options
        self._state = state
        ranks = loop.runtime.ranks
        last_step = steps if (steps := loop.runtime.last_step()) > 0 else math.inf
        self._epoch_steps, self._update_samples = ranks.broadcast(
            (min(loop.epoch_steps(), last_step), loop.update_samples())
        )
        self.budget = None if options.budget is None else Budget(options.budget, first_step, last_step, clock, ranks)

    def _has_reached(self, step: float, progress: Progress) -> bool:
        # Not an equality: the step jumps with several optimisers, and repeats under accumulation.
        if has_reached := progress.step >= step:
            self._state.last_scheduled = progress.step
        return has_reached

    def _is_due_by_default(self, progress: Progress, epoch_ends: bool) -> bool:
        if not epoch_ends:
            early = _next_early_step(self._state.last_scheduled, self._epoch_steps)
            return progress.epoch == 0 and self._has_reached(early, progress)
        epoch_samples = progress.logger_step / (progress.epoch + 1) * self._update_samples
        return epoch_samples >= _DENSE_EPOCHS * self._options.probe_size or _is_sparse_epoch(progress.epoch + 1)

    def is_due(self, progress: Progress, epoch_ends: bool) -> bool:
        epochs, steps = self._options.every_n_epochs, self._options.every_n_steps
        if epochs is None and steps is None and self.budget is None:
            return self._is_due_by_default(progress, epoch_ends)
        by_steps = steps is not None and self._has_reached(self._state.last_scheduled + steps, progress)
        by_budget = self.budget is not None and self.budget.due(progress.step)
        return by_steps or by_budget or (epoch_ends and epochs is not None and (progress.epoch + 1) % epochs == 0)
