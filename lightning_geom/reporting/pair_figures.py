"""Figures of how pairs and boundary points are distributed at single layers."""

import math

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from lightning_geom.reporting.canvas import curves, grid, legend, plain
from lightning_geom.reporting.stored import Run
from lightning_geom.theory import relu_angle

_THEORY = {"color": "#000000", "linewidth": 1.0}
_UNITS = {
    ("euclidean", "ratio"): "distance ratio",
    ("angle", "ratio"): "angle ratio",
    ("euclidean", "difference"): "distance difference (reference units)",
    ("angle", "difference"): "angle difference (rad)",
}
BOUNDARY_PANELS = {"closest other class": "closest_inter_{}_{}", "farthest same class": "farthest_intra_{}_{}"}
PAIR_PANELS = {"pairs from different classes": "{}_{}_inter", "pairs from one class": "{}_{}_intra"}
UNLABELLED_PANELS = {"all pairs": "{}_{}"}


def spread_layers(layers: list[str]) -> list[str]:
    """The first, middle and last."""
    return list(dict.fromkeys(layers[k] for k in (0, len(layers) // 2, -1))) if layers else []


def angle_maps(runs: list[Run]) -> Figure | None:
    lines = curves(runs)
    layers = spread_layers(list(dict.fromkeys(layer for line in lines for layer in line.snapshot.angle_maps)))
    if not layers:
        return None
    figure, axes = grid(len(layers), 3, 3.4)
    angles = torch.linspace(0, math.pi, 100)
    for ax, layer in zip(axes, layers, strict=True):
        depth = 1
        for line in lines:
            if layer in line.snapshot.angle_maps:
                before, after, spread = line.snapshot.angle_maps[layer].T
                ax.plot(before, after, **line.style)
                ax.fill_between(before, after - spread, after + spread, color=line.style["color"], alpha=0.15, lw=0)
                depth = max(depth, line.snapshot.relu_depths.get(layer, 1))
        ax.plot(angles.numpy(), relu_angle(angles, depth).numpy(), **_THEORY)  # type: ignore[arg-type]
        ax.set(xlim=(0, math.pi), ylim=(0, max(math.pi / 2, ax.get_ylim()[1])))
        ax.axline((0, 0), slope=1, color="#cccccc", linewidth=0.8, zorder=0)
        title = f"{plain(layer)} (theory for {depth} ReLU{'s' * (depth > 1)})"
        ax.set(title=title, xlabel="angle in the reference (rad)", ylabel="angle at the layer (rad)")
    theory = Line2D([], [], label="dense random layers", **_THEORY)  # type: ignore[arg-type]
    legend(figure, lines, theory, Line2D([], [], label="unchanged", color="#cccccc"))
    return figure


def histograms(runs: list[Run], layer: str | None, panels: dict[str, str]) -> Figure | None:
    """One row per entry of `panels`. Without a `layer`, each run shows the features that its head reads."""
    lines = curves(runs)
    layers = [layer or line.snapshot.features_layer for line in lines]
    tables = [line.snapshot.histograms.get(name, {}) for line, name in zip(lines, layers, strict=True)]
    cells = [
        (title, pattern.format(*kind), unit, kind[1] == "ratio")
        for title, pattern in panels.items()
        for kind, unit in _UNITS.items()
        if any(pattern.format(*kind) in table for table in tables)
    ]
    if not cells:
        return None
    figure, axes = grid(len(cells), 4, 2.4, extra=0.7)
    for ax, (title, quantity, unit, is_ratio) in zip(axes, cells, strict=True):
        limits = []
        for line, table in zip(lines, tables, strict=True):
            if quantity in table:
                counts, edges = table[quantity]
                density = counts / counts.sum() / np.diff(edges)
                ax.stairs(density, edges, **line.style | {"linewidth": 1.3})
                ax.stairs(density, edges, fill=True, color=line.style["color"], alpha=0.12)
                limits += [2 * edges[1] - edges[2], 2 * edges[-2] - edges[-3]]
        ax.axvline(1 if is_ratio else 0, color="#bbbbbb", linewidth=0.8, zorder=0)
        limits.append(1 if is_ratio else 0)
        margin = 0.04 * (max(limits) - min(limits))
        ax.set(title=title, xlabel=unit, ylabel="density", xlim=(min(limits) - margin, max(limits) + margin))
    figure.supxlabel(f"at layer {', '.join(map(plain, dict.fromkeys(layers)))}", fontsize=10)
    legend(figure, lines)
    return figure
