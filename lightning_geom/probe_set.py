"""`ProbeSet`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_geom._errors import Note
from lightning_geom.findings.finding import Finding
from lightning_geom.measurement.clock import Clock
from lightning_geom.measurement.faults import Faults
from lightning_geom.measurement.keys import Keys
from lightning_geom.measurement.options import Options
from lightning_geom.measurement.record import Heading, RunRecord
from lightning_geom.measurement.tracker import ProbeTracker
from lightning_geom.measurement.wrappers import is_writer
from lightning_geom.probing.data import ProbeData
from lightning_geom.probing.runtime import Runtime

if TYPE_CHECKING:
    from lightning_geom.reporting.folder_lock import LockedFolder
    from lightning_geom.reporting.outputs import Outputs
    from lightning_geom.reporting.sinks import Sink


@dataclass(frozen=True, kw_only=True)
class Destinations:
    """Where a loop's results go.

    Attributes:
        faults: Gets the failures to write or to log.
        log: What the `sinks` get, as in `GeometryMonitor`.
        suffix: What tells the keys from those of another callback that has the same sinks, such as "-2".
    """

    dirpath: str | PathLike[str] | None
    report: bool
    faults: Faults
    sinks: Sequence["Sink"] = ()
    log: str | Iterable[str] = "default"
    suffix: str = ""

    def keys(self, options: Options, probe: str = "") -> Keys:
        rename = f"monitor{self.suffix}/{{}}".format if self.suffix else str
        return Keys(self.log, options.metrics, probe, rename, f"geometry{self.suffix}_overview/")


@dataclass(kw_only=True)
class ProbeSet:
    """Measures a main probe and further ones whenever a loop says so, and sends the results on.

    `Tracker` and the Hugging Face callback are built on it. Every rank must make the same calls.

    Attributes:
        main: It is attached to its data already.
        further_data: By the name of their probe.
    """

    runtime: Runtime
    options: Options
    main: ProbeTracker
    further_data: Mapping[str, ProbeData]
    destinations: Destinations
    wants_baseline: bool
    _outputs: dict[str, "Outputs"] = field(default_factory=dict)  # By probe, the main one under "".
    _locked_folder: "LockedFolder | None" = None

    def __post_init__(self) -> None:
        self.clock = Clock(self.runtime.device)
        self.further = {name: ProbeTracker(self.main.faults.for_probe(name)) for name in self.further_data}
        for name, tracker in self.further.items():
            tracker.heading = Heading(name)
        given = self.destinations.dirpath
        self._dirpath = given if given is None or "://" in str(given) else Path(given).expanduser().absolute()

    @property
    def dirpath(self) -> Any:
        """A `Path`, a string for a URL, or None."""
        folder = self._outputs[""].folder if self._outputs else self._dirpath
        return getattr(folder, "url", folder)

    @property
    def report_path(self) -> Any:
        return self._outputs[""].report if self._outputs else None

    @property
    def _trackers(self) -> dict[str, ProbeTracker]:
        return {"": self.main, **self.further}

    def record(self, probe: str = "") -> RunRecord:
        return self.further[probe].record() if probe else self.main.record(self.further)

    def _open_outputs(self) -> None:
        wanted = self.destinations
        if self._outputs or not is_writer(self.runtime.ranks) or (self._dirpath is None and not wanted.sinks):
            return
        # These load matplotlib, which a loop without files does not need.
        from lightning_geom.reporting.outputs import Loggers, Outputs, lock_or_move
        from lightning_geom.reporting.sinks import ScalarsOnly
        from lightning_geom.reporting.stored import PROBES

        if self._dirpath is not None:
            self._locked_folder = lock_or_move(self._dirpath, wanted.faults)
        folder = self._locked_folder.folder if self._locked_folder else None
        loggers = Loggers(wanted.sinks, wanted.keys(self.options))
        # Without a logger, the first report is the only sign of life.
        self._outputs[""] = Outputs(folder, self.record(), wanted.report, wanted.faults, loggers, not wanted.sinks)
        for name in self.further:
            loggers = Loggers(list(map(ScalarsOnly, wanted.sinks)), wanted.keys(self.options, name))
            own_folder = folder and folder / PROBES / name
            self._outputs[name] = Outputs(own_folder, self.record(name), False, wanted.faults, loggers)

    def _measure_probe(self, name: str, step: int, epoch: int) -> None:
        tracker = self._trackers[name]
        with tracker.faults.on_all_ranks(self.runtime.ranks, "Measuring"):
            if not tracker.is_attached:
                data = self.further_data[name]
                tracker.attach(
                    self.runtime, data, self.options.for_further_probe(self.main.history[-1].scalars, data.split)
                )
            with self.clock.running(once=True):
                tracker.reader.prepare()
            with self.clock.running():
                tracker.measure(step, epoch)
                if name in self._outputs:
                    self._outputs[name].report_measurement(self.record(name), step, self.clock.fraction)

    def _measure_baseline(self, step: int) -> None:
        self.wants_baseline = False
        faults, ranks = self.main.faults, self.runtime.ranks
        with self.clock.running(once=True), faults.on_all_ranks(ranks, "Measuring the random baseline"):
            self.main.measure_baseline()
            if self._outputs:
                self._outputs[""].report_baseline(self.record(), step)

    def measure(self, step: int, epoch: int) -> list[Finding]:
        """Measure every probe with the present weights, and return the new findings."""
        faults, ranks = self.main.faults, self.runtime.ranks
        with self.clock.running(once=True), faults.on_all_ranks(ranks, "Preparing the outputs"):
            self._open_outputs()
        self._measure_probe("", step, epoch)
        if not self.main.history:
            return []
        for name in self.further:
            self._measure_probe(name, step, epoch)
        if self.wants_baseline and self.main.baseline is None:
            self._measure_baseline(step)
        new: list[Finding] = []
        with self.clock.running(), faults.on_all_ranks(ranks, "Reporting"):
            new = self.main.review(self.further, self.options.ignore)
            if self._outputs:
                self._outputs[""].report_findings(self.record(), new, step)
        return new

    def scalars(self, log: str | Iterable[str]) -> dict[str, float]:
        """Return each probe's latest snapshot under its keys."""
        names = log if isinstance(log, str) else list(log)
        found: dict[str, float] = {}
        for name, tracker in self._trackers.items():
            keys = Keys(names, self.options.metrics, name)
            found |= keys.for_loggers(tracker.history[-1], self.clock.fraction) if tracker.history else {}
        return found

    def draw(self, step: int = 0, force: bool = False) -> None:
        """Draw the report now. With `force`, also if that was turned off."""
        self._open_outputs()
        if self._outputs:
            self._outputs[""].draw(self.record(), step, force=force)

    def close(self) -> None:
        """Let go of the model and of the folder."""
        self._locked_folder = None
        for tracker in self._trackers.values():
            tracker.detach()

    def state_dict(self) -> dict[str, Any]:
        if self.main.has_old_key and self.runtime.ranks.world_size == 1:
            self.main.unlock()
        elif self.main.has_old_key:  # Unlocking needs all ranks, and one may call this alone.
            text = (
                "A state from an earlier version may lose the reference of cka_to_start. Call `measure` before saving"
            )
            self.main.faults.note([Note(text)])
        return self.main.state_dict() | {"probes": {name: other.state_dict() for name, other in self.further.items()}}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.main.load_state_dict(saved)
        for name in self.further.keys() & saved.get("probes", {}).keys():
            self.further[name].load_state_dict(saved["probes"][name])
        self._outputs = {}
