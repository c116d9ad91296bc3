"""Build the JSON data that the report's scripts read."""

import base64
import math
from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from lightning_geom.measurement.readings import AT_THE_OUTPUT, AT_THEIR_LARGEST, inputs, overview
from lightning_geom.measurement.snapshot import Snapshot
from lightning_geom.reporting.names import short_names
from lightning_geom.reporting.noise import ACCURACIES, R_SQUARED, WITH_KNOWN_NOISE, fixed_level, standard_error
from lightning_geom.reporting.page.explanations import explain
from lightning_geom.reporting.page.mistakes import mistakes
from lightning_geom.reporting.page.standing import standings
from lightning_geom.reporting.tables import (
    axis_label,
    density_curve,
    layers_of,
    shown_quantities,
    stages,
)
from lightning_geom.storage.encoding import encode_maps
from lightning_geom.storage.run import Run
from lightning_geom.theory import relu_angle

# Long runs are subsampled to about this many values, which keeps the page well under 10 MB.
_MAX_MAIN_VALUES = 560_000
_MAX_OTHER_VALUES = 200_000
_MAX_OVERVIEW_POINTS = 400
_OF_THE_PAPER = ("angle_ratio", "boundary_margin_lift", "mean_width_normalized")
_WITH_BANDS = (*ACCURACIES, *R_SQUARED, *_OF_THE_PAPER)


def _encode_floats(values: Any) -> str:
    """Encode an array as little-endian float32 in base64, for `decodeFloats` in shared.js."""
    with np.errstate(over="ignore"):
        return base64.b64encode(np.asarray(values, dtype="<f4").tobytes()).decode()


def _score_key(score: str) -> str:
    """Return the name of the model's own score on the page. A user's quantity may be called "accuracy" too."""
    return f"the model's {score}"


def _strided_history(run: Run, stride: int) -> list[Snapshot]:
    """Return every `stride`-th snapshot, and the last. `quantityTable` in selection.js finds the same steps."""
    count = len(run.history)
    indices = sorted({*range(0, count, stride), count - 1})
    return [run.history[index] for index in indices]


def _measured_quantities(run: Run) -> list[str]:
    """Return the quantities of the run's last and first snapshot."""
    snapshots = (run.history[-1], run.history[0])
    return list(dict.fromkeys(name for snapshot in snapshots for row in snapshot.scalars.values() for name in row))


def _values(snapshots: list[Snapshot], layers: list[str], quantity: str) -> list[float]:
    """Return the flat `(snapshots, layers)` array of one quantity, with NaN where it was not measured."""
    rows = [snapshot.scalars.get(layer) for snapshot in snapshots for layer in layers]
    return [math.nan if row is None else row.get(quantity, math.nan) for row in rows]


def _table_data(quantity: str, values: list[float], random: list[float], stride: int, last: Snapshot) -> dict[str, Any]:
    """Return what `quantityTable` in selection.js decodes."""
    errors = [standard_error(quantity, value, last.samples) for value in values] if quantity in _WITH_BANDS else None
    level = fixed_level(quantity, last)
    return {
        "stride": stride,
        "values": _encode_floats(values),
        "errors": errors and _encode_floats(errors),
        "random": _encode_floats(random) if random else None,
        "level": None if math.isnan(level.value) else level._asdict(),
    }


def _encode_histogram(counts: Any, edges: Any) -> str:
    """Encode a histogram's density curve as its first x, the spacing of x, and the densities."""
    x, density = density_curve(counts, edges)
    return _encode_floats([x[0], x[1] - x[0], *density])


def _stage_data(snapshot: Snapshot) -> dict[str, Any]:
    """Return a snapshot's histograms, angles and maps."""
    histograms = {
        layer: {quantity: _encode_histogram(*histogram) for quantity, histogram in by_quantity.items()}
        for layer, by_quantity in snapshot.histograms.items()
    }
    return {
        "step": snapshot.step,
        "probe": snapshot.probe,
        "histograms": histograms,
        "angles": {layer: _encode_floats(rows.T) for layer, rows in snapshot.angle_maps.items()},
        "map": encode_maps(snapshot) | {"by_sample": None} if snapshot.maps else None,
    }


def _overview_data(run: Run) -> dict[str, Any]:
    """Return the curves of the run's overview, with what each is held against and where it stands."""
    snapshots = _strided_history(run, stride=math.ceil(len(run.history) / _MAX_OVERVIEW_POINTS))
    rows = [overview(snapshot) for snapshot in snapshots]
    curves = {quantity: _encode_floats([row.get(quantity, math.nan) for row in rows]) for quantity in rows[-1]}
    errors = {
        name: _encode_floats(
            [standard_error(name, row.get(name, math.nan), s.samples) for row, s in zip(rows, snapshots, strict=True)]
        )
        for name in curves.keys() & WITH_KNOWN_NOISE
    }
    found = standings(run)
    return {
        "steps": [snapshot.step for snapshot in snapshots],
        "curves": curves,
        "errors": errors,
        "levels": {name: [level._asdict() for level in each.levels] for name, each in found.items()},
        "sentences": {name: each.sentence for name, each in found.items()},
    }


def _run_data(run: Run, strides: dict[str, int]) -> dict[str, Any]:
    """Return all that the page shows of one run, with each quantity subsampled by its stride."""
    layers = layers_of([run])
    last = run.history[-1]
    baseline = [] if run.baseline is None else [run.baseline]
    quantities = {}
    for name in _measured_quantities(run):
        values = _values(_strided_history(run, strides[name]), layers, name)
        quantities[name] = _table_data(name, values, _values(baseline, layers, name), strides[name], last)
    for name in last.output.keys() & AT_THE_OUTPUT:
        values = [snapshot.output.get(name, math.nan) for snapshot in run.history]
        quantities[_score_key(name)] = _table_data(name, values, [], 1, last)
    return {
        "name": run.name,
        "steps": [snapshot.step for snapshot in run.history],
        "layers": layers,
        "inner": last.inner,
        "inputs": inputs(last),
        "pooled": last.pooled,
        "features": last.features_layer,
        "relus": last.relu_depths,
        "references": last.references,
        "quantities": quantities,
        "overview": _overview_data(run),
        "size": f"{last.samples} {last.points}",
        "descriptions": wrong.descriptions if (wrong := mistakes(run)) else None,
        "predicted": last.by_sample.get("predicted"),
        "hardest": list(wrong.hardest) if wrong else [],
        "stages": {stage: _stage_data(snapshot) for stage, snapshot in stages(run).items()},
    }


def _strides(runs: list[Run], quantities: list[str], max_values: int) -> dict[str, int]:
    """Return the stride over steps, by quantity, at which all `quantities` together have about `max_values` values."""
    values_per_quantity = sum(len(run.history) * len(layers_of([run])) for run in runs)
    stride = max(1, math.ceil(values_per_quantity * len(quantities) / max_values))
    return dict.fromkeys(quantities, stride)


def _theory_curves(runs: list[Run]) -> dict[int, str]:
    """Return the theory's angle curve for one ReLU, and for each greater ReLU depth that the runs have."""
    depths = {1} | {depth for run in runs for depth in run.history[-1].relu_depths.values() if depth > 1}
    angles = torch.linspace(0, math.pi, 61, dtype=torch.float64, device="cpu")
    return {depth: _encode_floats(relu_angle(angles, depth)) for depth in depths}


def page_data(runs: list[Run], layer: str | None, probes: Collection[str], ranked: Collection[str]) -> dict[str, Any]:
    """Return what the report's scripts know as `data`, for runs that each have a measurement.

    Args:
        probes: The names of those that are further probes of another.
        ranked: The names of those of which one may be called the best.
    """
    main = shown_quantities(runs)
    others = sorted({name for run in runs for name in _measured_quantities(run)} - set(main))
    strides = _strides(runs, main, _MAX_MAIN_VALUES) | _strides(runs, others, _MAX_OTHER_VALUES)
    scores = {name: _score_key(name) for name in AT_THE_OUTPUT if any(name in run.history[-1].output for run in runs)}
    return {
        "runs": [
            _run_data(run, strides) | {"isProbe": run.name in probes, "isRanked": run.name in ranked} for run in runs
        ],
        "layer": layer,
        "layers": list(short_names(layers_of(runs)).items()),
        "main": main,
        "others": others,
        "scores": scores,
        "paper": _OF_THE_PAPER,
        "atTheirLargest": AT_THEIR_LARGEST,
        "labels": {name: axis_label(name) for name in strides} | {key: key for key in scores.values()},
        "explanations": {name: explain(name)._asdict() for name in strides}
        | {key: explain(name)._asdict() for name, key in scores.items()},
        "theory": _theory_curves(runs),
    }
