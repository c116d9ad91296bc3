"""`budget`, on a clock that only the test moves."""

import logging
import math
from itertools import pairwise

import pytest

from lightning_geom import GeometryMonitor
from lightning_geom.measurement.tracker import ProbeTracker
from lightning_geom.monitoring.schedule import Budget
from lightning_geom.probing.batching import BatchingSearch
from lightning_geom.runtime import devices
from lightning_geom.runtime.devices import Clock
from lightning_geom.runtime.ranks.group import Ranks
from tests import models as m
from tests.contract import Setup, outcome
from tests.models import monitor, steps


class Time:
    now = 0.0

    def perf_counter(self):
        return self.now


class CountingRanks(Ranks):
    exchanges = 0

    def first_numbers(self, *numbers):
        self.exchanges += 1
        return numbers


@pytest.fixture
def time(monkeypatch):
    monkeypatch.setattr(devices, "time", fake := Time())
    return fake


def simulate(time, length, cost, known=True, first=0):
    """Each step takes a second, and a measurement `cost` of them, but the first three times that."""
    clock, ranks, measured = Clock(), CountingRanks(), []
    budget = Budget(0.02, first, first + length if known else math.inf, clock, ranks)
    for step in range(first, first + length + 1):
        if step in (first, first + length) or budget.due(step):
            with clock.running():
                time.now += cost if measured else 3 * cost
            measured.append(step - first)
            budget.has_measured(step)
        time.now += 1
    return measured, (len(measured) - 1) * cost / length, ranks.exchanges


@pytest.mark.parametrize("first", [0, 5000])
@pytest.mark.parametrize(("length", "cost"), [(2000, 0.5), (2000, 3), (100_000, 20)])
def test_the_share_is_kept_and_used(time, length, cost, first):
    measured, share, exchanges = simulate(time, length, cost, first=first)
    assert 0.015 < share <= 0.02 and exchanges < 3 * len(measured) + 20


def test_steps_double_and_then_come_evenly(time):
    measured = simulate(time, 100_000, 20)[0]
    gaps = [b - a for a, b in pairwise(measured)]
    assert measured[1] < 20 and all(b == 2 * a for a, b in pairwise(measured[1:7]))
    assert max(gaps[12:-1]) < 1.1 * min(gaps[12:-1])


def test_a_run_with_no_known_end_and_one_that_can_afford_nothing(time):
    assert 0.015 < simulate(time, 100_000, 5, known=False)[1] < 0.021
    assert simulate(time, 2000, 100)[0] == [0, 2000]


@pytest.mark.parametrize("set_up", [0, 100])
def test_on_a_trainer_it_turns_the_epochs_off_and_changes_nothing(time, monkeypatch, caplog, set_up):
    class Timed(m.Plain):
        def on_train_batch_start(self, *_):
            time.now += 1

    def record(*arguments, original=ProbeTracker.measure):
        time.now += 0.5
        return original(*arguments)

    def plan(*arguments, original=BatchingSearch.plan):
        time.now += set_up
        return original(*arguments)

    caplog.set_level(logging.INFO)
    monkeypatch.setattr(ProbeTracker, "measure", record)
    monkeypatch.setattr(BatchingSearch, "plan", plan)
    setup, callback = Setup(Timed, lambda: (m.loader(),), trainer={"max_epochs": 50}), monitor(budget=0.02)
    assert outcome(setup, [callback])[1] == outcome(setup, [])[1]
    assert 6 <= len(callback.history) <= 9 and steps(callback)[-1] == 200 and steps(callback)[1] < 25
    assert "had no room" not in caplog.text
    outcome(setup, [callback := monitor(budget=0.002)])
    assert steps(callback) == [0, 200] and "`budget=0.002` had no room for a measurement of 0.5 s" in caplog.text


@pytest.mark.parametrize("budget", [0, 1, 5, "1%", True])
def test_bad_budgets(budget):
    with pytest.raises(ValueError, match="`budget` must be a fraction"):
        GeometryMonitor(budget=budget)
