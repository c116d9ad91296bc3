"""Spreading measurements so that they take a given share of the training time."""

import math
from typing import Any

from lightning_geom.measurement.overview import Clock
from lightning_geom.probing.ranks.group import Ranks

# Up to a third of the measurements, and at most this many, go to the doubling steps at the start.
_DOUBLINGS = 8
# Where the end is not known, the run is taken to last for this many more measurements.
_HORIZON = 12
_FOR_THE_END = 1.5  # In measurements: the last one, and the report.


def check_budget(budget: Any) -> None:
    if budget is not None and (isinstance(budget, bool) or not isinstance(budget, int | float) or not 0 < budget < 1):
        raise ValueError(
            f"`budget` must be a share of the training time between 0 and 1, such as 0.01, got {budget!r}."
        )


class Budget:
    """The first rank's clock decides. Ranks exchange one number at each measurement and each doubling of the step."""

    def __init__(self, share: float, first_step: int, last_step: float, clock: Clock, ranks: Ranks) -> None:
        """`last_step` is where the run is expected to end. It may be infinite."""
        self._share, self._first, self._last, self._clock, self._ranks = share, first_step, last_step, clock, ranks
        self._next_decision, self._measured_at = first_step + 1, first_step
        self._was_due = False
        self._cost = self._free = self._accounted = 0.0

    def has_measured(self, step: int) -> None:
        """Call after any measurement. The first is not charged. Less its set-up, each is the estimate for the next."""
        recurring = self._clock.seconds - self._clock.set_up
        self._cost, self._accounted = recurring - self._accounted, recurring
        self._free, self._measured_at = self._free or self._clock.seconds, step

    def _gap(self, step: int) -> float:
        """How many steps are to lie between the last measurement and the next."""
        trained = self._clock.elapsed - self._clock.seconds
        step_seconds = trained / (step - self._first)
        if self._cost == 0 or step_seconds <= 0:  # Nothing has been measured yet, as after a resume.
            return self._measured_at - self._first
        last = self._last
        if not step < last < math.inf:
            last = step + _HORIZON * self._cost / (self._share * step_seconds)
        allowed = self._share * step_seconds * (last - self._first) - (self._clock.seconds - self._free)
        count = allowed / self._cost - _FOR_THE_END
        if count < 1:
            return math.inf
        even = (last - self._measured_at) / (count + 1)
        return min(even, max(self._measured_at - self._first, even / 2 ** min(_DOUBLINGS, count // 3)))

    def due(self, step: int) -> bool:
        """Call on every rank at the same steps."""
        if step < self._next_decision:
            return False
        gap = max(1, self._gap(step))
        is_due = step - self._measured_at >= gap
        if is_due:  # Also if that measurement fails, the next is not to follow at once.
            self._measured_at = step
        # The cost of a measurement is known only after it, so the step after one always decides anew.
        following = step + 1 if is_due else math.ceil(min(self._measured_at + gap, 2 * step - self._first))
        self._next_decision, answer = divmod(self._ranks.first_number(2 * following + is_due), 2)
        self._was_due |= bool(answer)
        return bool(answer)

    @property
    def complaint(self) -> str:
        """For the end of a run."""
        if self._was_due:
            return ""
        return (
            f"`budget={self._share:g}` had no room for a measurement of {self._cost:.2g} s. The first and the last are "
            "taken regardless. For more, raise it or lower `probe_size`."
        )
