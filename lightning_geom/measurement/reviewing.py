"""Keeping a run's findings up to date, and saying each new one once."""

import logging
from collections.abc import Collection, Mapping
from functools import partial

from lightning_geom._errors import Note, describe
from lightning_geom.findings.finding import Evidence, Finding
from lightning_geom.findings.review import review
from lightning_geom.measurement.faults import Faults
from lightning_geom.measurement.state import State

log = logging.getLogger("lightning_geom")


def warn_of_failed_rule(faults: Faults, kind: str, error: Exception) -> None:
    faults.note([Note(f"The check for {kind} failed ({describe(error)})")])


def update_findings(
    state: State, probes: Mapping[str, State], ignore: Collection[str], faults: Faults
) -> list[Finding]:
    """Returns the new ones. Every rank has the same snapshots, and so comes to the same findings."""
    known = len(state.findings)
    run = Evidence(state.history, {name: probe.history for name, probe in probes.items()}, state.training)
    review(state.findings, run, state.reviewed, ignore, partial(warn_of_failed_rule, faults))
    # The last step is looked at again next time, since a further probe may still be catching up with it.
    state.reviewed = max((snapshot.step for snapshot in (*state.history[-1:], state.training) if snapshot), default=0)
    for finding in state.findings[known:] if faults.is_rank_zero else ():
        log.warning("lightning_geom found %s", finding)
    return state.findings[known:]
