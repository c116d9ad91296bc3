"""`ProbeBuilder`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from lightning_geom.callbacks.feed import Feed, data_sets
from lightning_geom.callbacks.runtime import TrainerRuntime
from lightning_geom.callbacks.scheduled_probe import ScheduledProbe
from lightning_geom.measurement.clock import Clock
from lightning_geom.measurement.keys import Keys
from lightning_geom.measurement.options import Options
from lightning_geom.measurement.record import Heading
from lightning_geom.measurement.tracker import ProbeTracker
from lightning_geom.reporting.locations import Location
from lightning_geom.reporting.outputs import Loggers, Outputs
from lightning_geom.reporting.sinks import ScalarsOnly, Sink
from lightning_geom.reporting.stored import PROBES
from lightning_geom.reporting.writer import read_copies

MAIN = ""  # The name of the probe that is not among the `extra_probes`.


def further(trackers: dict[str, ProbeTracker]) -> dict[str, ProbeTracker]:
    return {name: tracker for name, tracker in trackers.items() if name != MAIN}


@dataclass(frozen=True, kw_only=True)
class ProbeBuilder:
    """Gives each probe of a monitor its data and its outputs, at the start of a run.

    Attributes:
        trackers: By probe.
        keys_for: Gives the keys of the probe with that name.
        open_sinks: Opens the Trainer's loggers.
        stored_as: If the folder has the curves of a `fit`, an evaluation joins them as a probe of this name.
    """

    runtime: TrainerRuntime
    trackers: dict[str, ProbeTracker]
    options: Options
    clock: Clock
    watched: dict[str, str]
    keys_for: Callable[[str], Keys]
    open_sinks: Callable[[], list[Sink]]
    folder: Location | None
    stored_as: str
    writes_report: bool
    wants_baseline: bool
    say: Callable[[str], None]

    def _outputs(self, name: str) -> Outputs:
        tracker = self.trackers[name]
        if self.stored_as:
            name = f"{self.stored_as}-{name}" if name else self.stored_as
        if name == MAIN:
            loggers = Loggers(self.open_sinks(), self.keys_for(name), adds_epoch=True)
            return Outputs(self.folder, tracker.record(), self.writes_report, tracker.faults, loggers)
        loggers = Loggers([ScalarsOnly(sink) for sink in self.open_sinks()], self.keys_for(name), adds_epoch=True)
        folder = self.folder and self.folder / PROBES / name
        tracker.heading = Heading(name)
        return Outputs(folder, tracker.record(), False, tracker.faults, loggers)

    def build(self, name: str, given: Any, main: ScheduledProbe | None) -> ScheduledProbe:
        """Return the probe of that name. `given` is the user's argument for it."""
        runtime, tracker = self.runtime, self.trackers[name]
        record = partial(tracker.record, further(self.trackers) if name == MAIN else None)
        copies = tracker.copies
        earlier, tracker.copied_from = tracker.copied_from, data_sets(runtime.trainer)
        has_other_stream = earlier is not None and list(map(id, earlier)) != list(map(id, tracker.copied_from))
        outputs = None
        with tracker.faults.on_all_ranks(runtime.ranks, "Preparing the outputs"):
            if runtime.trainer.is_global_zero:
                outputs = self._outputs(name)
                if tracker.history:
                    copies = copies or read_copies(record().run_id, [outputs.folder, tracker.copies_folder])
                    outputs.store(record())
                if copies and has_other_stream:
                    copies = []
                    outputs.discard_copies()
        feed = None
        with tracker.faults.on_all_ranks(runtime.ranks, "Measuring"):
            feed = Feed(runtime, given, f"`extra_probes[{name!r}]`" if name else "`probe`", self.options, copies)
        return ScheduledProbe(
            title=f"GeometryMonitor, for the probe {name!r}," if name else "GeometryMonitor",
            runtime=runtime,
            tracker=tracker,
            feed=feed,
            options=self.options,
            keys=self.keys_for(name),
            outputs=outputs,
            record=record,
            watched=self.watched,
            clock=self.clock,
            wants_baseline=self.wants_baseline and main is None,
            main=main,
            say=self.say,
        )
