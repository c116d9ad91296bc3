"""The runs, quantities and stages that the report and the still figures both show."""

import math
from dataclasses import replace
from os import PathLike
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_geom._errors import unknown
from lightning_geom.findings.readings import value
from lightning_geom.measurement.snapshot import Snapshot
from lightning_geom.metrics._registry import REGISTRY
from lightning_geom.reporting.locations import RemotePath
from lightning_geom.reporting.names import distinct_names
from lightning_geom.reporting.stored import Run, load_runs, replayed_findings

# The paper's quantities lead, in the order of its argument.
_FIRST = (
    "angle_ratio",
    "euclidean_distortion",
    "mean_width_normalized",
    "closest_inter_euclidean_ratio",
    "farthest_intra_euclidean_ratio",
    "boundary_margin",
    "boundary_margin_lift",
    "knn_accuracy",
    "knn_r2",
    "retrieval_accuracy",
)
_MAX_SHOWN = 15


def _as_run(source: Any) -> Run:
    if isinstance(source, Run):
        return source
    if isinstance(source, Snapshot):
        return Run("snapshot", [source], findings=replayed_findings(Run("snapshot", [source])))
    if hasattr(source, "_run_states"):  # A monitor or a Tracker.
        return Run.of("run", *source._run_states())
    return Run("run", source.history, source.baseline)


def as_runs(sources: tuple[Any, ...]) -> list[Run]:
    if not sources:
        raise TypeError("Give at least one run: a folder, a `Run`, a `GeometryMonitor`, a `Tracker` or a `Snapshot`.")
    runs = []
    for source in sources:
        runs += load_runs(source) if isinstance(source, str | PathLike | RemotePath) else [_as_run(source)]
    names = distinct_names([run.name for run in runs], [run.folder for run in runs])
    return [replace(run, name=name) for run, name in zip(runs, names, strict=True)]


def check_layer(runs: list[Run], layer: str | None) -> None:
    if layer is not None and layer not in layers_of(runs):
        raise ValueError(unknown("layer", layer, layers_of(runs)))


def short_number(number: float) -> str:
    return "n/a" if math.isnan(number) else f"{number:.3g}"


def axis_label(quantity: str) -> str:
    return REGISTRY[quantity].axis_labels.get(quantity, "value") if quantity in REGISTRY else "value"


def layers_of(runs: list[Run]) -> list[str]:
    return list(dict.fromkeys(layer for run in runs for snapshot in run.history[::-1] for layer in snapshot.scalars))


def series(snapshot: Snapshot) -> tuple[list[str], list[str]]:
    """The layers outside blocks, and those inside. On one line they would zigzag."""
    return [layer for layer in snapshot.scalars if layer not in snapshot.inner], snapshot.inner


def shown_quantities(runs: list[Run]) -> list[str]:
    """Those of the measured quantities that figures show."""
    present = dict.fromkeys(q for run in runs for s in run.history[-1:] for row in s.scalars.values() for q in row)
    if all(len(stages(run)) < 2 for run in runs):
        present.pop("cka_to_start", None)  # A lone measurement is its own start.
    shown = [name for name in present if name not in REGISTRY or REGISTRY[name].shows(name)]
    shown.sort(key=lambda name: _FIRST.index(name) if name in _FIRST else len(_FIRST))
    return shown[:_MAX_SHOWN]


def stages(run: Run) -> dict[str, Snapshot]:
    """The random baseline, the first measurement and the last, as far as the run has them."""
    found = {} if run.baseline is None else {"random": run.baseline}
    if len(run.history) > 1:
        found["start"] = run.history[0]
    return found | ({"latest": run.history[-1]} if run.history else {})


def layer_table(run: Run) -> tuple[list[str], list[list[Any]]]:
    """Column names and rows: one row for each layer at each stage."""
    quantities = shown_quantities([run])
    rows = [
        [layer, stage, *(value(snapshot, layer, name) for name in quantities)]
        for layer in layers_of([run])
        for stage, snapshot in stages(run).items()
    ]
    return ["layer", "stage", *quantities], rows


def outline(counts: NDArray[np.int64], edges: NDArray[np.float64]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """A histogram as a density curve. Outliers count towards the end bins, and few samples get wider bins."""
    merged = 1 if counts.sum() > 4000 else 2 if counts.sum() > 400 else 4
    counts = np.add.reduceat(counts, range(0, len(counts), merged))
    step = edges[2] - edges[1]
    middles = edges[1] - step + step * merged * (np.arange(-1, len(counts) + 1) + 0.5)
    return middles, np.pad(counts / counts.sum() / (step * merged), 1)
