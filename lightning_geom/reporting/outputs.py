"""Sending one probe's results to its folder and to the loggers, on the first rank."""

import math
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path

from lightning_geom._errors import Note
from lightning_geom.findings.finding import Finding
from lightning_geom.measurement.faults import Faults
from lightning_geom.measurement.keys import Keys
from lightning_geom.measurement.record import RunRecord
from lightning_geom.measurement.snapshot import Snapshot
from lightning_geom.probing.samples.batches import Batch
from lightning_geom.reporting.drawings import draw_figures
from lightning_geom.reporting.files import replace_file
from lightning_geom.reporting.folder_lock import LockedFolder, lock_folder
from lightning_geom.reporting.html import render_page
from lightning_geom.reporting.locations import Location, locate
from lightning_geom.reporting.sinks import Sink
from lightning_geom.reporting.stored import REPORT, Run, with_scan
from lightning_geom.reporting.writer import RunWriter

_REPORT_SECONDS = 15 * 60


def lock_or_move(wanted: str | PathLike[str] | Location, faults: Faults) -> LockedFolder:
    """Lock `wanted`, or another folder with a warning. It is this job's for as long as the result is held."""
    locked = lock_folder(locate(wanted))
    if locked.folder != locate(wanted):
        faults.note([Note(f"Another job is writing to {locate(wanted)}, so this one writes to {locked.folder}")])
    return locked


def _without_samples(run: Run) -> Run:
    """Return the run without its maps, which have a point and a label for each sample. Loggers upload what they get."""
    history = [replace(snapshot, maps={}, class_names={}) for snapshot in run.history]
    return replace(run, history=history, probes={name: _without_samples(other) for name, other in run.probes.items()})


@dataclass
class Loggers:
    """`adds_epoch` is for Lightning, which gives every logged row its epoch."""

    sinks: Sequence[Sink]
    keys: Keys
    adds_epoch: bool = False


class Outputs:
    """Writes and logs what it is given. Each destination is tried by itself, so one that fails stops no other.

    In its methods, `step` is on the loggers' own axis.

    Args:
        resumed: The run so far. The folder's files that belong to it are kept.
        draws_report: Whether to draw the report and the figures.
        draws_first: Whether to draw them at the first measurement already.

    Attributes:
        report: Where the report is, once it has been written.
    """

    def __init__(
        self,
        folder: Location | None,
        resumed: RunRecord,
        draws_report: bool,
        faults: Faults,
        loggers: Loggers | None = None,
        draws_first: bool = False,
    ) -> None:
        self._writer = None if folder is None else RunWriter(folder, resumed.run_id, len(resumed.history))
        self._draws_report = draws_report
        self._faults = faults
        self._sinks = () if loggers is None else loggers.sinks
        self._keys = Keys("default", []) if loggers is None else loggers.keys
        self._adds_epoch = loggers is not None and loggers.adds_epoch
        self._drawn_at = -math.inf if draws_first else time.monotonic()
        self._timed_drawings = 0
        self.report: Location | None = None

    @property
    def folder(self) -> Location | None:
        return None if self._writer is None else self._writer.folder

    def _run(self, record: RunRecord) -> Run:
        run = Run.of(record)
        run.warnings += [text for text in self._faults.warnings if text not in run.warnings]  # Those on writing it.
        return run

    def _writing(self) -> AbstractContextManager[None]:
        return self._faults.tolerating(f"Writing to {self.folder}")

    def _logging(self, sink: Sink) -> AbstractContextManager[None]:
        return self._faults.tolerating(f"Logging to {type(sink.logger).__name__}")

    def store(self, record: RunRecord) -> None:
        """Bring the stored run up to date."""
        if self._writer is None:
            return
        with self._writing():
            before = self._writer.folder
            self._writer.write(self._run(record))
            if self._writer.folder != before:
                self._faults.note([Note(f"Another run took {before}, so this one goes on in {self._writer.folder}")])

    def store_copies(self, copies: list[Batch]) -> str | None:
        """Store a probe that was copied from training, and return its folder. A checkpoint must not hold it."""
        if self._writer is not None and copies:
            with self._writing():
                self._writer.write_copies(copies)
                folder = self._writer.folder
                if isinstance(folder, Path):
                    return str(folder.absolute())
                return folder.url if folder.url == str(folder) else None  # Nor must it hold a password.
        return None

    def discard_copies(self) -> None:
        """Make room for the probe of another stream."""
        if self._writer is not None:
            with self._writing():
                self._writer.set_copies_aside()

    def report_measurement(self, record: RunRecord, step: int, time_fraction: float) -> None:
        """Store and log the latest snapshot."""
        self.store(record)
        snapshot = record.history[-1]
        epoch = {"epoch": snapshot.epoch} if self._adds_epoch else {}
        for sink in self._sinks:
            with self._logging(sink):
                scalars = self._keys.for_loggers(snapshot, time_fraction)
                if not self._keys.is_overview_only:
                    sink.measurement(scalars | epoch, snapshot, step)
                elif scalars:
                    sink.measurement(scalars | epoch, Snapshot(), step)

    def report_findings(self, record: RunRecord, new: list[Finding], step: int = 0) -> None:
        """Store the findings, log the `new` ones, and redraw if that is due. Call once all probes are measured."""
        if not record.history:
            return
        self.store(record)
        if new:
            for sink in self._sinks:
                with self._logging(sink):
                    sink.alert(new, step)
                    sink.findings(self._run(record), step)
        if time.monotonic() - self._drawn_at > _REPORT_SECONDS:
            self._timed_drawings += 1
            # Loggers keep every version, so they get only drawings 1, 2, 4, 8 and so on.
            self.draw(record, step, to_loggers=self._timed_drawings.bit_count() == 1)
        elif new:
            self.draw(record, step, to_loggers=False)

    def report_baseline(self, record: RunRecord, step: int) -> None:
        self.store(record)
        if record.baseline is None or self._keys.is_overview_only:
            return
        for sink in self._sinks:
            with self._logging(sink):
                sink.baseline(self._keys.logged_scalars(record.baseline, f"{sink.section}_random/"), step)

    def _page(self, run: Run) -> str | None:
        with self._faults.tolerating("Drawing the report"):
            return render_page([run])
        return None

    def _write_page(self, run: Run, folder: Location) -> None:
        with self._writing():
            run = with_scan(run, folder)
        if (page := self._page(run)) is not None:
            with self._writing():
                replace_file(folder / REPORT, page)
                self.report = folder / REPORT

    def draw(self, record: RunRecord, step: int = 0, to_loggers: bool = True, force: bool = False) -> None:
        """Draw the report, and the loggers' figures and tables. With `force`, also if that was turned off."""
        self._drawn_at = time.monotonic()
        if not record.history:
            return
        run = self._run(record)
        sinks = [sink for sink in self._sinks if sink.draws and to_loggers]
        self.store(record)
        if run.findings or run.warnings:
            for sink in sinks:
                with self._logging(sink):
                    sink.findings(run, step)
        if not (self._draws_report or force) or not (sinks or self._writer):
            return
        if self._writer is not None:
            self._write_page(run, self._writer.folder)
        page = self._page(_without_samples(run)) if any(sink.shows_pages for sink in sinks) else None
        figures = []
        if sinks and not self._keys.is_overview_only:
            with self._faults.tolerating("Drawing the figures"):
                figures = draw_figures([run])
        for sink in sinks:
            with self._logging(sink):
                if page is not None:
                    sink.page(page, step)
                if not self._keys.is_overview_only:
                    sink.figures(run, figures, self._keys.logged_scalars(run.history[-1]), step)
