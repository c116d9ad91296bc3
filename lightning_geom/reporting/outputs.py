"""Where one probe's results go on the first rank: its folder and the loggers."""

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from lightning_geom._errors import Note
from lightning_geom.findings.finding import Finding
from lightning_geom.measurement.faults import Faults
from lightning_geom.measurement.keys import Keys
from lightning_geom.measurement.snapshot import Snapshot
from lightning_geom.measurement.state import State
from lightning_geom.reporting.claiming import Claim, claim
from lightning_geom.reporting.drawings import draw_figures
from lightning_geom.reporting.files import replace_file
from lightning_geom.reporting.html import render_page
from lightning_geom.reporting.locations import Location, locate
from lightning_geom.reporting.sinks import Sink
from lightning_geom.reporting.stored import REPORT, Run, read_hardest
from lightning_geom.reporting.writer import RunWriter

_REPORT_SECONDS = 15 * 60


def claim_folder(wanted: str | PathLike[str] | Location, faults: Faults) -> Claim:
    """The folder is this job's for as long as the claim is held."""
    found = claim(locate(wanted))
    if found.folder != locate(wanted):
        faults.note([Note(f"Another job is writing to {wanted}, so this one writes to {found.folder}")])
    return found


@dataclass
class Loggers:
    sinks: Sequence[Sink]
    keys: Keys


class Outputs:
    """Each destination is tried by itself, so one that fails does not stop the others. `step` is the loggers' own."""

    def __init__(
        self,
        name: str,
        folder: Location | None,
        state: State,
        report: bool,
        faults: Faults,
        loggers: Loggers | None = None,
        probes: Mapping[str, State] | None = None,
        draws_first: bool = False,
    ) -> None:
        """`state` is the run so far: what a resumed run keeps of the folder."""
        self._name, self._report, self._faults, self._tolerating = name, report, faults, faults.tolerating
        self._writer = None if folder is None else RunWriter(folder, state.run_id, len(state.history))
        self._loggers = loggers or Loggers((), Keys("default", []))
        self._probes = probes or {}
        self.report: Location | None = None  # Once it is written.
        self._drawn_at, self._drawings = -math.inf if draws_first else time.monotonic(), 0

    @property
    def folder(self) -> Location | None:
        return None if self._writer is None else self._writer.folder

    def _run(self, state: State) -> Run:
        state.warnings += [text for text in self._faults.warnings if text not in state.warnings]
        return Run.of(self._name, state, self._probes)

    def _writing(self) -> AbstractContextManager[None]:
        return self._tolerating(f"Writing to {self._writer and self._writer.folder}")

    def _logging(self, sink: Sink) -> AbstractContextManager[None]:
        return self._tolerating(f"Logging to {type(sink.logger).__name__}")

    def store(self, state: State) -> None:
        if self._writer is not None:
            with self._writing():
                before = self._writer.folder
                self._writer.write(self._run(state))
                if self._writer.folder != before:
                    self._faults.note(
                        [Note(f"Another run took {before}, so this one goes on in {self._writer.folder}")]
                    )

    def store_samples(self, state: State) -> None:
        """A probe from a stream cannot be drawn again, and must not go into a checkpoint."""
        if self._writer is not None and state.can_save_copies:
            with self._writing():
                self._writer.write_samples(state.copied)
                state.folder = str(
                    self._writer.folder.absolute() if isinstance(self._writer.folder, Path) else self._writer.folder
                )

    def measurement(self, state: State, step: int = 0, time_share: float = math.nan) -> None:
        self.store(state)
        snapshot, keys = state.history[-1], self._loggers.keys
        for sink in self._loggers.sinks:
            with self._logging(sink):
                scalars = keys.scalars(snapshot, True) | keys.overview(
                    snapshot, time_share, f"{sink.section}_overview/"
                )
                if scalars or not keys.is_overview_only:
                    shown = Snapshot() if keys.is_overview_only else snapshot
                    sink.measurement(scalars | {"epoch": snapshot.epoch}, shown, step)

    def findings(self, state: State, new: list[Finding], step: int = 0) -> None:
        """Call once all probes have been measured at a step. It also redraws the report if that is due."""
        if not state.history:
            return
        self.store(state)
        for sink in self._loggers.sinks if new else ():
            with self._logging(sink):
                sink.alert(new, step)
                sink.findings(self._run(state), step)
        if time.monotonic() - self._drawn_at > _REPORT_SECONDS:
            self._drawings += 1
            # Loggers keep every version, so they get drawings 1, 2, 4, 8 and so on.
            self.draw(state, step, to_loggers=self._drawings.bit_count() == 1)
        elif new:
            self.draw(state, step, to_loggers=False)

    def baseline(self, state: State, step: int) -> None:
        self.store(state)
        for sink in self._loggers.sinks if state.baseline and not self._loggers.keys.is_overview_only else ():
            with self._logging(sink):
                sink.baseline(self._loggers.keys.scalars(state.baseline, True, f"{sink.section}_random/"), step)  # type: ignore[arg-type]

    def _page(self, run: Run) -> str | None:
        page = None
        if self._writer is not None:
            with self._writing():
                run.hardest = read_hardest(self._writer.folder)
        with self._tolerating("Drawing the report"):
            page = render_page([run])
        if self._writer is not None and page is not None:
            with self._writing():
                replace_file(self._writer.folder / REPORT, page)
                self.report = self._writer.folder / REPORT
        return page

    def draw(self, state: State, step: int = 0, to_loggers: bool = True, force: bool = False) -> None:
        """The report, and the loggers' figures and tables."""
        self._drawn_at = time.monotonic()
        run, sinks = self._run(state), [sink for sink in self._loggers.sinks if sink.draws and to_loggers]
        if not run.history:
            return
        self.store(state)
        for sink in sinks if run.findings or run.warnings else ():
            with self._logging(sink):
                sink.findings(run, step)
        if not (self._report or force) or not (sinks or self._writer):
            return
        page, drawn, keys = self._page(run), [], self._loggers.keys
        if sinks and not keys.is_overview_only:
            with self._tolerating("Drawing the figures"):
                drawn = draw_figures([run])
        for sink in sinks:
            with self._logging(sink):
                if page is not None:
                    sink.page(page, step)
                if not keys.is_overview_only:
                    sink.figures(run, drawn, keys.scalars(run.history[-1], True), step)
