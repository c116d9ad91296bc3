"""Select the runs, layers, quantities and snapshots that the report and the still figures show."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_geom._errors import unknown
from lightning_geom.findings.review import PASSED
from lightning_geom.measurement.readings import value
from lightning_geom.measurement.snapshot import Snapshot
from lightning_geom.metrics._registry import REGISTRY
from lightning_geom.storage.run import Run

# The paper's quantities are shown first, in the order in which it introduces them.
_FIRST_QUANTITIES = (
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
_MAX_SHOWN_QUANTITIES = 15


def check_layer(runs: list[Run], layer: str | None) -> None:
    """Raise `ValueError` if a `layer` is given that no run has measured."""
    if layer is not None and layer not in layers_of(runs):
        raise ValueError(unknown("layer", layer, layers_of(runs)))


def short_number(number: float) -> str:
    """Return three significant digits, or "n/a" for NaN."""
    return "n/a" if math.isnan(number) else f"{number:.3g}"


class Checks(NamedTuple):
    """Kinds of finding by the outcome of their checks. Those that did not run are grouped by the reason."""

    passed: list[str]
    lacking: dict[str, list[str]]
    inapplicable: dict[str, list[str]]


def grouped_checks(checks: Mapping[str, str]) -> Checks:
    grouped = Checks([kind for kind, reason in checks.items() if reason == PASSED], {}, {})
    for kind, reason in checks.items():
        if reason != PASSED:
            by_reason = grouped.inapplicable if reason.startswith("is for") else grouped.lacking
            by_reason.setdefault(reason, []).append(kind)
    return grouped


def axis_label(quantity: str) -> str:
    """Return the label that was registered with a quantity, or else "value"."""
    if quantity not in REGISTRY:
        return "value"
    return REGISTRY[quantity].axis_labels.get(quantity, "value")


def layers_of(runs: list[Run]) -> list[str]:
    """Return every layer that the runs have measured, run by run, in the order of each run's latest snapshot."""
    layers = (layer for run in runs for snapshot in reversed(run.history) for layer in snapshot.scalars)
    return list(dict.fromkeys(layers))


def outer_layers(snapshot: Snapshot) -> list[str]:
    """Return the layers that do not lie inside a measured block, in depth order."""
    return [layer for layer in snapshot.scalars if layer not in snapshot.inner]


def _display_order(quantity: str) -> int:
    """Return the sort key that puts the paper's quantities first."""
    if quantity in _FIRST_QUANTITIES:
        return _FIRST_QUANTITIES.index(quantity)
    return len(_FIRST_QUANTITIES)


def shown_quantities(runs: list[Run]) -> list[str]:
    """Return the main quantities in display order, which get a panel in the figures and a column in the tables."""
    latest = [run.history[-1] for run in runs if run.history]
    measured = dict.fromkeys(name for snapshot in latest for row in snapshot.scalars.values() for name in row)
    if all(len(stages(run)) < 2 for run in runs):
        measured.pop("cka_to_start", None)  # A single measurement is its own CKA reference, so this is always 1.
    shown = [name for name in measured if name not in REGISTRY or REGISTRY[name].shows(name)]
    shown.sort(key=_display_order)
    return shown[:_MAX_SHOWN_QUANTITIES]


def stages(run: Run) -> dict[str, Snapshot]:
    """Return those of the snapshots "random", "start" and "latest" that a run has. A lone measurement is "latest"."""
    snapshots = {}
    if run.baseline is not None:
        snapshots["random"] = run.baseline
    if len(run.history) > 1:
        snapshots["start"] = run.history[0]
    if run.history:
        snapshots["latest"] = run.history[-1]
    return snapshots


def subsample_history(run: Run, max_count: int) -> list[Snapshot]:
    """Return at most `max_count` evenly spaced snapshots of a measured run, with the first and the last."""
    indices = np.unique(np.linspace(0, len(run.history) - 1, max_count).round().astype(int))
    return [run.history[index] for index in indices]


def layer_table(run: Run) -> tuple[list[str], list[list[Any]]]:
    """Return the column names of a table of the main quantities, and a row for each layer at each stage."""
    quantities = shown_quantities([run])
    rows = [
        [layer, stage, *(value(snapshot, layer, name) for name in quantities)]
        for layer in layers_of([run])
        for stage, snapshot in stages(run).items()
    ]
    return ["layer", "stage", *quantities], rows


def density_curve(
    counts: NDArray[np.int64], edges: NDArray[np.float64]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return evenly spaced bin centres and the density at each, with a zero added at both ends.

    Neighbouring bins are merged if there are few samples, so that the curve is less noisy. The outer bins hold the
    outliers, and are drawn as wide as the others.
    """
    total = counts.sum()
    if total > 4000:
        bins_per_group = 1
    elif total > 400:
        bins_per_group = 2
    else:
        bins_per_group = 4
    counts = np.add.reduceat(counts, range(0, len(counts), bins_per_group))
    bin_width = edges[2] - edges[1]
    group_width = bin_width * bins_per_group
    left_edge = edges[1] - bin_width
    centres = left_edge + group_width * (np.arange(-1, len(counts) + 1) + 0.5)
    return centres, np.pad(counts / total / group_width, 1)


# Its rows: for each title, the quantity's name with blanks for the metric and the comparison.
BOUNDARY_ROWS = {"closest other class": "closest_inter_{}_{}", "farthest same class": "farthest_intra_{}_{}"}


PAIR_ROWS = {"pairs from different classes": "{}_{}_inter", "pairs from one class": "{}_{}_intra"}


UNLABELLED_ROWS = {"all pairs": "{}_{}"}


def first_middle_last(layers: list[str]) -> list[str]:
    """Return the first, the middle and the last layer, without repeats."""
    if not layers:
        return []
    return list(dict.fromkeys([layers[0], layers[len(layers) // 2], layers[-1]]))
