"""Which quantities and stages the figures and tables show."""

import math
from typing import Any

from lightning_geom.measurement.snapshot import Snapshot
from lightning_geom.metrics._registry import REGISTRY
from lightning_geom.reporting.stored import Run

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


def axis_label(quantity: str) -> str:
    return REGISTRY[quantity].axis_labels.get(quantity, "value") if quantity in REGISTRY else "value"


def value(snapshot: Snapshot, layer: str, quantity: str) -> float:
    return snapshot.scalars.get(layer, {}).get(quantity, math.nan)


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
