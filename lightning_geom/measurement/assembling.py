"""From each layer's fetched values to a snapshot."""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from lightning_geom._errors import Note
from lightning_geom.functional._map import finished_map
from lightning_geom.functional._statistics import HISTOGRAM_BINS
from lightning_geom.measurement.fetching import Values
from lightning_geom.measurement.options import Options
from lightning_geom.measurement.snapshot import Histogram, Snapshot, histogram_with
from lightning_geom.probing.layers.moments import ENTRANCE
from lightning_geom.probing.layers.plan import Plan


@dataclass
class LayerResult:
    radius: float
    scalars: dict[str, float] = field(default_factory=dict)
    skipped: dict[str, int] = field(default_factory=dict)
    histograms: dict[str, Histogram] = field(default_factory=dict)
    angle_map: NDArray[np.float64] | None = None
    map: NDArray[np.float32] | None = None
    token_cosine: float | None = None


def layer_result(values: Values) -> LayerResult:
    found = LayerResult(float(values["radius",]))
    for key in sorted((key for key in values if len(key) > 1), key=lambda key: key[1]):
        kind, value = key[0], values[key]
        if kind == "scalar":
            name = key[2]
            while name in found.scalars:  # A user's metric must not overwrite another quantity.
                name += "_own"
            found.scalars[name], found.skipped[name] = float(value), int(values.get(("skipped", *key[1:]), 0))
        elif kind == "histogram" and value[:HISTOGRAM_BINS].any():
            found.histograms[key[2]] = histogram_with(value[:HISTOGRAM_BINS], value[HISTOGRAM_BINS:])
        elif kind == "angles" and len(rows := value[np.isfinite(value[:, 0])]):
            found.angle_map = rows
    if ("map",) in values and math.isfinite(found.radius):
        found.map = finished_map(values["map",])
    if ("token cosine",) in values:
        found.token_cosine = float(values["token cosine",])
    return found


def _with_one_nan(scalars: dict[str, float]) -> dict[str, float]:
    """So that equal snapshots have equal dictionaries."""
    return {name: math.nan if math.isnan(value) else value for name, value in scalars.items()}


def assemble(
    layers: dict[str, LayerResult],
    plan: Plan,
    options: Options,
    references: dict[str, str],
    moments: dict[str, dict[str, float]],
) -> Snapshot:
    taps, widest = {tap.name: tap for tap in plan.taps}, options.max_features or math.inf
    return Snapshot(
        features_layer=plan.features,
        sketched=[name for name, tap in taps.items() if tap.width > widest],
        scalars={name: _with_one_nan(layer.scalars) for name, layer in layers.items()},
        histograms={name: layer.histograms for name, layer in layers.items()},
        skipped={name: layer.skipped for name, layer in layers.items()},
        angle_maps={name: layer.angle_map for name, layer in layers.items() if layer.angle_map is not None},
        maps={name: layer.map for name, layer in layers.items() if layer.map is not None},
        token_cosines={name: layer.token_cosine for name, layer in layers.items() if layer.token_cosine is not None},
        relu_depths={name: max(0, taps[name].relus - taps[other].relus) for name, other in references.items()},
        references=dict(references),
        inner=[name for name, tap in taps.items() if tap.is_inner],
        points=options.points,
        inputs={name: moments[name] for name in plan.fixed_inputs if name in moments},
        entrances={n.removeprefix(ENTRANCE): found for n, found in moments.items() if n not in plan.fixed_inputs},
    )


def degenerate_layers(layers: dict[str, LayerResult]) -> list[Note]:
    notes = []
    if broken := [name for name, layer in layers.items() if not math.isfinite(layer.radius)]:
        notes.append(Note(f"NaN or infinite activations: the quantities of {', '.join(broken)} are NaN", is_fault=True))
    if dead := [name for name, layer in layers.items() if layer.radius == 0]:
        text = f"Dead layer: every sample has the same output at {', '.join(dead)}, so ratios are NaN"
        notes.append(Note(text, is_fault=True))
    return notes
