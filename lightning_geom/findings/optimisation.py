"""Rules on how the real steps update the weights."""

import math
from itertools import pairwise

from lightning_geom.findings import requirements
from lightning_geom.findings.finding import (
    CAUSES_IN_THE_LAYERS,
    CAUSES_IN_THE_SET_UP,
    Evidence,
    Symptom,
    is_measured,
    rule,
)
from lightning_geom.findings.predictions import unmoved_failure
from lightning_geom.findings.scores import recent_losses
from lightning_geom.training.record import StepRecord

_LEAST_UPDATES = 4
_MOSTLY = 0.8

_SPENT_RATE = 1e-4  # Of the largest so far.
_LEAST_SPENT_STEPS = 40
# A shorter run may be a smoke test, under the schedule of the whole job.
_LEAST_PLANNED_STEPS = 200
_MOST_SCHEDULE_EXCESS = 4
_LEAST_FALL, _LEAST_RISE, _LEAST_RISEN_STEPS = 0.2, 1 / 3, 50


def _has_watched_updates(run: Evidence) -> str | None:
    lacking = f"needs {_LEAST_UPDATES + 1} updates of weights that are not sharded, among the first steps"
    return requirements.watched_steps(run) or (None if run.steps.updates >= _LEAST_UPDATES else lacking)


@rule(needs=[_has_watched_updates], reads_snapshots=False)
def stale_gradients(run: Evidence) -> Symptom | None:
    """Look for gradients that are never set to zero."""
    record = run.steps
    if record.stale_updates < _MOSTLY * record.updates:
        return None
    return Symptom(
        [],
        f"{record.stale_updates} of {record.updates} updates used gradients that still held those of the update "
        "before. Call `optimizer.zero_grad()` between each `step()` and the next backward pass.",
    )


def _spent_schedule(record: StepRecord) -> str | None:
    """Return how the rate has fallen to nothing in the first half of a run, if it has."""
    peak = max(record.peak_rate, 0)
    spent = [block["rate"] <= _SPENT_RATE * peak for block in record.blocks]
    if not spent[-1]:
        return None
    since = record.blocks[len(spent) - [*spent[::-1], False].index(False)]["step"]
    if record.step - since < _LEAST_SPENT_STEPS or not since < record.last_step / 2 or not peak > 0:
        return None
    return (
        f"The learning rate has been {record.blocks[-1]['rate']:.2g} since step {since} at the latest, from "
        f"{peak:.3g}, and the run has {record.last_step:.0f} steps. Build the schedule for that "
        "many, and check whether it is to advance by step or by epoch."
    )


def _long_schedule(record: StepRecord) -> str | None:
    planned = record.last_step
    if planned >= _LEAST_PLANNED_STEPS and record.schedule_steps > _MOST_SCHEDULE_EXCESS * planned:
        return (
            f"The schedule is {record.schedule_steps:.0f} steps long and the run {planned:.0f}, so the learning rate "
            "stays near its start. Build the schedule for the run's steps, and not for its samples."
        )
    return None


def _risen_loss(record: StepRecord) -> Symptom | None:
    """Return how the loss has given back much of its fall for good, if it has. A game of two optimisers may do so."""
    recent = [block for block in record.blocks if block["step"] > record.step - _LEAST_RISEN_STEPS]
    earlier = record.blocks[: -max(3, len(recent) + 1)]
    if record.optimizers != 1 or len(earlier) < 2 or not record.data_terms:
        return None
    start, (loss, guess) = earlier[0]["loss"], recent_losses(record)
    # The worse of two in a row, since the best of many noisy ones is luck.
    best = min((max(pair, key=lambda block: block["loss"]) for pair in pairwise(earlier)), key=lambda b: b["loss"])
    later = record.blocks[len(earlier) :]
    has_risen = all(block["loss"] - best["loss"] > _LEAST_RISE * (start - best["loss"]) for block in later)
    # Targets that move, as in Q-learning, raise the loss of a constant guess too.
    is_poor = loss > guess / 2 > 0
    if not (best["loss"] < (1 - _LEAST_FALL) * start and has_risen and is_poor):
        return None
    peak = max(block["rate"] for block in record.blocks if block["step"] >= best["step"])
    if not peak > best["rate"]:  # Then nothing points to the rate.
        return None
    text = (
        f"The loss fell from {start:.3g} to {best['loss']:.3g} by step {best['step']}, at a learning rate of "
        f"{best['rate']:.3g}. As that rose to {peak:.3g}, the loss went back to {later[-1]['loss']:.3g}. "
        "Lower the peak."
    )
    return Symptom([], text, step=best["step"], unless=CAUSES_IN_THE_SET_UP)


def _has_rates(run: Evidence) -> str | None:
    if is_measured(run) is None and unmoved_failure(run) is not None:
        return None
    if lacking := requirements.watched_steps(run):
        return lacking
    return "is for optimisers that have a rate" if math.isnan(run.steps.blocks[-1]["rate"]) else None


@rule("non_finite", "bad_targets", "stale_gradients", needs=[_has_rates], is_withdrawn=True, reads_snapshots=False)
def learning_rate(run: Evidence) -> Symptom | None:
    """Look for a learning rate that is too high or too low."""
    if record := run.steps if run.steps.blocks else None:
        if text := _spent_schedule(record) or _long_schedule(record):
            return Symptom([], text)
        if risen := _risen_loss(record):
            return risen
    text = None if is_measured(run) else unmoved_failure(run)
    return None if text is None else Symptom([], text, unless=(*CAUSES_IN_THE_SET_UP, *CAUSES_IN_THE_LAYERS))
