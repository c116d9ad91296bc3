"""Turning what users pass to a report or a figure into runs, and those into one table of numbers."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from os import PathLike
from typing import Any, NamedTuple

from upath import UPath

from lightning_geom._errors import GeometryWarning
from lightning_geom.measurement.snapshot import Snapshot
from lightning_geom.reporting.names import distinct_names
from lightning_geom.storage.files import Location, listing, locate, refresh, shown
from lightning_geom.storage.reader import HYDRA, UNSHARED_FOLDER, load_run, run_folder
from lightning_geom.storage.run import Run, reviewed


class Gathered(NamedTuple):
    """`left_out` has a sentence for each run that could not be read."""

    runs: list[Run]
    left_out: list[str]


def _live_run(source: Any) -> Run:
    if isinstance(source, Run):
        return source
    if isinstance(source, Snapshot):
        return reviewed(Run("snapshot", [source]))
    if hasattr(source, "_record"):  # A callback or a Tracker.
        return source._record()
    if not hasattr(source, "history"):
        raise TypeError(f"Give a folder, a `Run`, a callback, a `Tracker` or a `Snapshot`, not {type(source)}.")
    return Run("run", source.history, source.baseline)


def _is_job(folder: Location) -> bool:
    return run_folder(folder) is not None or (folder / HYDRA).exists()


def _jobs(given: Location) -> list[Location]:
    """Return the folder of one run, or those directly below a sweep's."""
    refresh(given)
    entries = [*listing(given), *listing(given / UNSHARED_FOLDER)]  # The second are the trials of a search.
    jobs = [] if run_folder(given) else [entry for entry in entries if _is_job(entry)]
    return sorted(jobs, key=lambda job: (len(job.name), job.name)) or [given]


def _with_distinct_names(runs: list[Run]) -> list[Run]:
    names = distinct_names([run.name for run in runs], [run.folder for run in runs])
    return [replace(run, name=name) for run, name in zip(runs, names, strict=True)]


def gather_runs(sources: tuple[Any, ...]) -> Gathered:
    """Return the runs of these sources under unique names, and warn of each damaged or failed one among several.

    Raises:
        ValueError: If no run can be read, or if a folder is not that of a run at all.
    """
    if not sources:
        raise TypeError("Give at least one run: a folder, a `Run`, a `GeometryMonitor`, a `Tracker` or a `Snapshot`.")
    runs, left_out, errors = [], [], []
    for source in sources:
        if not isinstance(source, str | PathLike | UPath):
            runs.append(_live_run(source))
            continue
        for job in _jobs(locate(source)):
            try:
                runs.append(load_run(job))
            except ValueError as error:
                if not _is_job(job):
                    raise
                errors.append(error)
                cause = error if run_folder(job) else "It stored no measurement, so it may have failed. Read its log."
                left_out.append(f"The run in {shown(job)} is left out. {cause}")
    if not runs:
        raise errors[0]
    for text in left_out:
        warnings.warn(text, GeometryWarning, stacklevel=3)
    return Gathered(_with_distinct_names(runs), left_out)


_COLUMNS = ("run", "probe", "step", "layer", "quantity", "value")
_OUTPUT = "(output)"


def _rows(run: Run) -> Iterator[tuple[Any, ...]]:
    for probe, measured in {"main": run, **run.probes}.items():
        for snapshot in measured.history:
            for layer, values in (snapshot.scalars | {_OUTPUT: snapshot.output}).items():
                yield from ((run.name, probe, snapshot.step, layer, name, value) for name, value in values.items())


def table(*runs: Any) -> dict[str, list[Any]]:
    """Return every measured value of one run or of several, ready for `pandas.DataFrame`.

    Args:
        *runs: Each is the folder of a stored run or of a sweep, a `Run`, a callback, a `Tracker` or a `Snapshot`.

    Returns:
        The columns `run`, `probe`, `step`, `layer`, `quantity` and `value`. The probe is "main" or one of
        `extra_probes`, and the model's own score stands under the layer "(output)".
    """
    rows = [row for run in gather_runs(runs).runs for row in _rows(run)]
    return {name: [row[number] for row in rows] for number, name in enumerate(_COLUMNS)}
