"""Figures with layers along an axis."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogFormatter

from lightning_geom.findings.readings import value
from lightning_geom.reporting.canvas import (
    CONTROL,
    INNER,
    Curve,
    control_key,
    curves,
    grid,
    layer_ticks,
    legend,
    name_room,
    plain,
)
from lightning_geom.reporting.stored import Run
from lightning_geom.reporting.tables import axis_label, layers_of, series, shown_quantities

_MAX_COLUMNS = 200


def heat_maps(run: Run) -> Figure | None:
    quantities = shown_quantities([run])
    if len(run.history) < 2 or not quantities:
        return None
    picked = np.unique(np.linspace(0, len(run.history) - 1, _MAX_COLUMNS).round().astype(int))
    columns = [*([run.baseline] if run.baseline else []), *(run.history[k] for k in picked)]
    inner = [layer for layer in layers_of([run]) if layer in run.history[-1].inner]
    layers = [layer for layer in layers_of([run]) if layer not in inner] + inner
    figure, axes = grid(len(quantities), 3, 0.8 + 0.11 * min(len(layers), 20), left=0.5 + name_room(layers), right=0.7)
    ticks = range(bool(run.baseline), len(columns), -(-len(picked) // 5))
    for number, (ax, quantity) in enumerate(zip(axes, quantities, strict=True)):
        values = np.array([[value(snapshot, layer, quantity) for snapshot in columns] for layer in layers])
        ax.set_facecolor("#eeeeee")
        image = ax.imshow(np.ma.masked_invalid(values), aspect="auto", interpolation="none")
        figure.colorbar(image, cax=ax.inset_axes((1.02, 0, 0.035, 1))).ax.locator_params(nbins=4)
        ax.set(title=plain(quantity, 36), xlabel="step")
        ax.set_xticks(ticks, [str(columns[k].step) for k in ticks])
        if inner:
            ax.axhline(len(layers) - len(inner) - 0.5, color="white", linewidth=2.5)
        if run.baseline:
            ax.axvline(0.5, color="white", linewidth=2.5)
            ax.set_xlabel("step (first column: random weights)")
        if number % 3 == 0:
            ax.set_yticks(*layer_ticks(layers))
            ax.set_ylabel("layer (below: inside blocks)" if inner else "layer")
        else:
            ax.set_yticks([])
    return figure


def _plot(ax: Axes, line: Curve, own: list[str], layers: list[str], quantity: str, **style: Any) -> None:
    """Runs of different networks each have only some of the `layers`."""
    if any(quantity in line.snapshot.scalars[layer] for layer in own):
        positions = sorted(map(layers.index, own))
        ax.plot(positions, [value(line.snapshot, layers[k], quantity) for k in positions], **line.style | style)


def _profile(ax: Axes, lines: list[Curve], layers: list[str], quantity: str, label: str) -> None:
    table = np.array([[value(line.snapshot, layer, quantity) for layer in layers] for line in lines])
    for line in lines:
        _plot(ax, line, series(line.snapshot)[0], layers, quantity, marker="o", markersize=3)
    for line in lines:
        outer, inner = series(line.snapshot)
        _plot(ax, line, inner, layers, quantity, **INNER)
        _plot(ax, line, outer, layers, f"{quantity}_control", **CONTROL)
    finite = table[np.isfinite(table)]
    if len(finite) and finite.min() > 0 and finite.max() > 100 * finite.min():
        ax.set_yscale("log")
        ax.yaxis.set_major_formatter("{x:g}")
        ax.yaxis.set_minor_formatter(LogFormatter(labelOnlyBase=True))
    elif len(finite) and np.ptp(finite) < 1e-3 * abs(finite.max()):
        ax.set_ylim(*sorted((0.95 * finite.max(), 1.05 * finite.max())))
    if quantity.endswith(("angle_ratio", "euclidean_ratio", "_lift")):
        ax.axhline(1, color="#cccccc", linewidth=0.8, zorder=0)
    ax.set_xticks(*layer_ticks(layers), rotation=55, ha="right", rotation_mode="anchor", fontsize=8)
    ax.set(title=plain(quantity, 36), xlabel="layer", ylabel=label, xlim=(-0.5, len(layers) - 0.5))


def _profiles(runs: list[Run], labels: dict[str, str]) -> Figure | None:
    measured = {name for run in runs for row in run.history[-1].scalars.values() for name in row}
    labels = {name: label for name, label in labels.items() if name in measured}
    if not labels:
        return None
    lines, layers = curves(runs), layers_of(runs)
    figure, axes = grid(len(labels), 3, 1.9, below=0.45 + 0.75 * name_room(layers), left=0.8)
    for ax, (quantity, label) in zip(axes, labels.items(), strict=True):
        _profile(ax, lines, layers, quantity, label)
    keys = [control_key()] if any(f"{name}_control" in measured for name in labels) else []
    if any(line.snapshot.inner for line in lines):
        keys.append(Line2D([], [], color="#000000", label="inside blocks", **INNER))
    legend(figure, lines, *keys)
    return figure


def depth_profiles(runs: list[Run]) -> Figure | None:
    return _profiles(runs, {name: axis_label(name) for name in shown_quantities(runs)})


def mean_width(runs: list[Run]) -> Figure | None:
    if "mean_width_normalized" not in shown_quantities(runs):
        return None
    labels = {"mean_width": "mean width", "mean_width_normalized": axis_label("mean_width_normalized")}
    return _profiles(runs, labels | {"scale": "gain in distance"})
