"""Which quantities and stages the figures and tables show."""

import math
from typing import Any

from lightning_geom.measurement.catalogue import QUANTITIES, REQUESTED
from lightning_geom.measurement.snapshot import Snapshot
from lightning_geom.reporting.stored import Run

HEADLINES = {
    "angle_ratio": "angle / reference angle",
    "euclidean_distortion": "spread of log distance ratio",
    "mean_width_normalized": "mean width / RMS radius",
    "closest_inter_euclidean_ratio": "distance / reference distance",
    "farthest_intra_euclidean_ratio": "distance / reference distance",
    "boundary_margin": "closest other / farthest same",
    "knn_accuracy": "nearest-neighbour accuracy",
    "participation_ratio": "effective dimensions",
    "cka_to_start": "similarity to the start",
}
_MAX_SHOWN = 12


def value(snapshot: Snapshot, layer: str, quantity: str) -> float:
    return snapshot.scalars.get(layer, {}).get(quantity, math.nan)


def layers_of(runs: list[Run]) -> list[str]:
    return list(dict.fromkeys(layer for run in runs for snapshot in run.history[::-1] for layer in snapshot.scalars))


def shown_quantities(runs: list[Run]) -> list[str]:
    """The headline quantities that were measured, then requested and users' own ones."""
    present = dict.fromkeys(q for run in runs for s in run.history[-1:] for row in s.scalars.values() for q in row)
    if all(len(stages(run)) < 2 for run in runs):
        present.pop("cka_to_start", None)  # A lone measurement is its own start.
    extra = [name for name in present if name in REQUESTED or name not in QUANTITIES]
    return ([name for name in HEADLINES if name in present] + extra)[:_MAX_SHOWN]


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
