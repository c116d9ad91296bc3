"""Where a monitor's results go: `callback_metrics` on every rank; loggers and files on the first."""

import math
import time
from collections.abc import Iterable
from contextlib import AbstractContextManager

import torch
from lightning.pytorch import Trainer

from lightning_geom._errors import unknown
from lightning_geom.callbacks.faults import Faults
from lightning_geom.callbacks.schedule import KEY_PREFIX
from lightning_geom.measurement.catalogue import QUANTITIES, REQUESTED, STARRED, is_builtin
from lightning_geom.measurement.options import Options
from lightning_geom.measurement.snapshot import Snapshot
from lightning_geom.reporting.html import write_page
from lightning_geom.reporting.plates import plates
from lightning_geom.reporting.sinks import Sink
from lightning_geom.reporting.stored import REPORT, Run, RunWriter, read_hardest

_REPORT_SECONDS = 15 * 60


class Keys:
    """The names of scalars, and which of them loggers get."""

    def __init__(self, log: str | Iterable[str], options: Options) -> None:
        self._names = [log] if isinstance(log, str) else list(log)
        measured = [q for metric in options.metrics for q in getattr(metric, "_quantities", ())]
        self._unchecked = [name for name in self._names if name not in ("default", "all", *measured)]
        for name in self._unchecked:
            if name in QUANTITIES:
                raise ValueError(f"`log` names {name!r}, which is not measured. Add it to `metrics`.")
            if all(map(is_builtin, options.metrics)):
                raise ValueError(unknown("quantity", name, ["default", "all", *measured]))
        self._measured = set(measured)
        self.renamed: dict[str, str] = {}

    def missing(self, snapshot: Snapshot) -> str | None:
        """A complaint about a name in `log` that no metric of the user's turned out to give."""
        given = [name for row in snapshot.scalars.values() for name in row]
        return next((unknown("quantity in `log`", name, given) for name in self._unchecked if name not in given), None)

    def _logged(self, quantity: str) -> bool:
        by_default = quantity in STARRED or quantity in REQUESTED or quantity not in self._measured
        return "all" in self._names or quantity in self._names or ("default" in self._names and by_default)

    def scalars(self, snapshot: Snapshot, logged_only: bool, prefix: str = KEY_PREFIX) -> dict[str, float]:
        return {
            f"{prefix}{quantity}/{self.renamed.get(layer, layer)}": value
            for layer, row in snapshot.scalars.items()
            for quantity, value in row.items()
            if not logged_only or self._logged(quantity)
        }


def set_callback_metrics(trainer: Trainer, scalars: dict[str, float], watched: dict[str, str]) -> None:
    """A watched key with no value gets the worst one: a missing key would end the job, and so would NaN."""
    worst = {"min": torch.finfo(torch.float32).max, "max": torch.finfo(torch.float32).min}
    values = [worst[watched[key]] if key in watched and math.isnan(v) else v for key, v in scalars.items()]
    with torch.inference_mode(False):
        # Separate tensors: as views of one, each would carry all the others into a checkpoint.
        trainer.callback_metrics.update(
            {
                key: torch.tensor(value, dtype=torch.float32, device="cpu")
                for key, value in zip(scalars, values, strict=True)
            }
        )


class Outputs:
    """The first rank's files and loggers. Each is tried by itself, so one that fails does not stop the others."""

    def __init__(self, writer: RunWriter | None, sinks: list[Sink], keys: Keys, report: bool, faults: Faults) -> None:
        self._writer, self._sinks, self._keys, self._report = writer, sinks, keys, report
        self._tolerating = faults.tolerating
        self._drawn_at, self._drawings = time.monotonic(), 0

    def _writing(self) -> AbstractContextManager[None]:
        return self._tolerating(f"Writing to {self._writer and self._writer.folder}")

    def _logging(self, sink: Sink) -> AbstractContextManager[None]:
        return self._tolerating(f"Logging to {type(sink.logger).__name__}")

    def store(self, run: Run) -> None:
        if self._writer is not None:
            with self._writing():
                self._writer.write(run)

    def measurement(self, run: Run, step: int) -> None:
        self.store(run)
        snapshot = run.history[-1]
        for sink in self._sinks:
            with self._logging(sink):
                sink.measurement(self._keys.scalars(snapshot, True) | {"epoch": snapshot.epoch}, snapshot, step)
        if time.monotonic() - self._drawn_at > _REPORT_SECONDS:
            self._drawings += 1
            # Loggers keep every version, so they get drawings 1, 2, 4, 8 and so on.
            self.overview(run, step, to_loggers=self._drawings.bit_count() == 1)

    def baseline(self, run: Run, step: int) -> None:
        self.store(run)
        assert run.baseline is not None
        for sink in self._sinks:
            with self._logging(sink):
                sink.baseline(self._keys.scalars(run.baseline, True, f"{sink.section}_random/"), step)

    def overview(self, run: Run, step: int, to_loggers: bool = True) -> None:
        """The report, and the loggers' figures and tables."""
        self._drawn_at = time.monotonic()
        sinks = [sink for sink in self._sinks if sink.draws and to_loggers]
        if not run.history or not self._report or not (sinks or self._writer):
            return
        drawn = []
        with self._tolerating("Drawing the figures"):
            drawn = plates([run])
        if self._writer is not None:
            with self._writing():
                self._writer.write(run)
                run.hardest = read_hardest(self._writer.folder)
                write_page(self._writer.folder / REPORT, [run], drawn)
        for sink in sinks:
            with self._logging(sink):
                sink.overview(run, drawn, self._keys.scalars(run.history[-1], True), step)
