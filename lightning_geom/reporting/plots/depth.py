"""The figures that have the layers along one axis."""

import math
from itertools import groupby
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FixedFormatter, FixedLocator, LogFormatter
from numpy.typing import ArrayLike

from lightning_geom.measurement.readings import value
from lightning_geom.reporting.plots.canvas import (
    CONTROL_STYLE,
    INNER_STYLE,
    Curve,
    NotebookFigure,
    add_legend,
    control_legend_handle,
    escape_name,
    layer_label_width,
    layer_ticks,
    panel_grid,
    stage_curves,
)
from lightning_geom.reporting.plots.rendering import STYLE
from lightning_geom.reporting.tables import (
    axis_label,
    layers_of,
    outer_layers,
    shown_quantities,
    subsample_history,
)
from lightning_geom.storage.run import Run

_PANELS_PER_ROW = 3
_MAX_TITLE_LENGTH = 36
_MAX_HEAT_MAP_STEPS = 200
_MAX_STEP_TICKS = 5
_SLANTED: dict[str, Any] = {"rotation": 55, "ha": "right", "rotation_mode": "anchor", "fontsize": 8}


def heat_maps(run: Run, most: int | None = None) -> Figure | None:
    """Draw the first `most` main quantities by layer and by measurement, or return None if there is no time axis."""
    quantities = shown_quantities([run])[:most]
    if len(run.history) < 2 or not quantities:
        return None
    history = subsample_history(run, _MAX_HEAT_MAP_STEPS)
    baseline = [run.baseline] if run.baseline else []
    columns = baseline + history
    tick_positions = range(len(baseline), len(columns), math.ceil(len(history) / _MAX_STEP_TICKS))
    tick_labels = [str(columns[position].step) for position in tick_positions]

    all_layers = layers_of([run])
    inner = [layer for layer in all_layers if layer in run.history[-1].inner]
    outer = [layer for layer in all_layers if layer not in inner]
    layers = outer + inner

    panel_height = 0.8 + 0.11 * min(len(layers), 20)
    figure, axes = panel_grid(
        len(quantities), _PANELS_PER_ROW, panel_height, left=0.5 + layer_label_width(layers), right=0.7
    )
    for index, (ax, quantity) in enumerate(zip(axes, quantities, strict=True)):
        values = np.array([[value(snapshot, layer, quantity) for snapshot in columns] for layer in layers])
        ax.set_facecolor("#eeeeee")  # It shows through the undefined cells.
        image = ax.imshow(np.ma.masked_invalid(values), aspect="auto", interpolation="none")
        colorbar = figure.colorbar(image, cax=ax.inset_axes((1.02, 0, 0.035, 1)))
        colorbar.ax.locator_params(nbins=4)
        ax.set(title=escape_name(quantity, _MAX_TITLE_LENGTH), xlabel="step")
        # `set_xticks` would build the artists of every tick, which `render_image` does not need.
        ax.xaxis.set_major_locator(FixedLocator(tick_positions))
        ax.xaxis.set_major_formatter(FixedFormatter(tick_labels))
        if inner:
            ax.axhline(len(outer) - 0.5, color="white", linewidth=2.5)
        if baseline:
            ax.axvline(0.5, color="white", linewidth=2.5)
            ax.set_xlabel("step (first column: random weights)")
        if index % _PANELS_PER_ROW == 0:
            ax.set_yticks(*layer_ticks(layers))
            ax.set_ylabel("layer (below: inside blocks)" if inner else "layer")
        else:
            ax.set_yticks([])
    return figure


def _plot_layers(
    ax: Axes, curve: Curve, layers: list[str], axis_layers: list[str] | None, quantity: str, **style: Any
) -> None:
    """Plot `quantity` at `layers`, if it was measured there. Without `axis_layers`, the axis is the relative depth."""
    snapshot = curve.snapshot
    if not any(quantity in snapshot.scalars[layer] for layer in layers):
        return
    order = axis_layers or list(snapshot.scalars)
    spacing = 1 if axis_layers else 1 / max(1, len(order) - 1)
    points = []
    for _, stretch in groupby(sorted(layers, key=order.index), key=snapshot.pooled.get):
        points += [(spacing * order.index(layer), value(snapshot, layer, quantity)) for layer in stretch]
        points.append((math.nan, math.nan))  # A line across a change of pooling would show a change that is none.
    ax.plot(*zip(*points[:-1], strict=True), **(curve.style | style))


def _choose_y_scale(ax: Axes, values: list[float]) -> None:
    """Use a log scale if `values` span over two orders of magnitude, and wider limits if they are almost constant."""
    finite = [number for number in values if math.isfinite(number)]
    if not finite:
        return
    low = min(finite)
    high = max(finite)
    if low > 0 and high > 100 * low:
        ax.set_yscale("log")
        ax.yaxis.set_major_formatter("{x:g}")
        ax.yaxis.set_minor_formatter(LogFormatter(labelOnlyBase=True))
    elif high - low < 1e-3 * abs(high):
        # Autoscaling would magnify rounding errors.
        ax.set_ylim(*sorted((0.95 * high, 1.05 * high)))


def _draw_profile(ax: Axes, curves: list[Curve], layers: list[str] | None, quantity: str, y_label: str) -> None:
    """Draw one quantity against these layers, or without them against the relative depth."""
    for curve in curves:
        _plot_layers(ax, curve, outer_layers(curve.snapshot), layers, quantity, marker="o", markersize=3)
    for curve in curves:
        # The layers inside blocks get their own line, because one line through all layers would zigzag.
        _plot_layers(ax, curve, curve.snapshot.inner, layers, quantity, **INNER_STYLE)
        _plot_layers(ax, curve, outer_layers(curve.snapshot), layers, f"{quantity}_control", **CONTROL_STYLE)
    _choose_y_scale(
        ax, [value(curve.snapshot, layer, quantity) for curve in curves for layer in curve.snapshot.scalars]
    )
    if quantity.endswith(("angle_ratio", "euclidean_ratio", "_lift")):
        ax.axhline(1, color="#cccccc", linewidth=0.8, zorder=0)  # A ratio of 1 means no change.
    ax.set(title=escape_name(quantity, _MAX_TITLE_LENGTH), ylabel=y_label)
    if layers is None:
        ax.set(xlabel="relative depth", xlim=(-0.05, 1.05))
    else:
        ax.set_xticks(*layer_ticks(layers), **_SLANTED)
        ax.set(xlabel="layer", xlim=(-0.5, len(layers) - 0.5))


def _draw_profiles(runs: list[Run], y_labels: dict[str, str]) -> Figure | None:
    """Draw a panel for each quantity in `y_labels` that was measured. Return `None` if there is none."""
    measured = {quantity for run in runs for row in run.history[-1].scalars.values() for quantity in row}
    quantities = [quantity for quantity in y_labels if quantity in measured]
    if not quantities:
        return None
    curves = stage_curves(runs)
    layers = layers_of(runs)
    have_same_layers = all(layers_of([run]) == layers for run in runs)
    below = 0.45 + 0.75 * layer_label_width(layers) if have_same_layers else 0.6
    figure, axes = panel_grid(len(quantities), _PANELS_PER_ROW, panel_height=1.9, below=below, left=0.8)
    for ax, quantity in zip(axes, quantities, strict=True):
        _draw_profile(ax, curves, layers if have_same_layers else None, quantity, y_labels[quantity])
    extra_handles = []
    if any(f"{quantity}_control" in measured for quantity in quantities):
        extra_handles.append(control_legend_handle())
    if any(curve.snapshot.inner for curve in curves):
        extra_handles.append(Line2D([], [], color="#000000", label="inside blocks", **INNER_STYLE))
    add_legend(figure, curves, *extra_handles)
    return figure


def depth_profiles(runs: list[Run], most: int | None = None) -> Figure | None:
    """Draw the first `most` main quantities against depth, or return None if none was measured."""
    return _draw_profiles(runs, {quantity: axis_label(quantity) for quantity in shown_quantities(runs)[:most]})


def mean_width(runs: list[Run]) -> Figure | None:
    """Draw the raw and the normalised mean width against depth with the gain that tells them apart, if measured."""
    if "mean_width_normalized" not in shown_quantities(runs):
        return None
    y_labels = {
        "mean_width": "mean width",
        "mean_width_normalized": axis_label("mean_width_normalized"),
        "scale": "gain in distance",
    }
    return _draw_profiles(runs, y_labels)


def similarity_map(cka: ArrayLike, first_layers: list[str], second_layers: list[str]) -> Figure:
    """Draw the CKA of two models' layers as a heat map, with the first model's depth running upwards."""
    with mpl.rc_context(STYLE):
        size = 4.6 + layer_label_width(first_layers), 3.8 + layer_label_width(second_layers)
        figure = NotebookFigure(figsize=size, layout="constrained")
        ax = figure.add_subplot(facecolor="#eeeeee")  # It shows through the undefined cells.
        image = ax.imshow(np.ma.masked_invalid(cka), vmin=0, vmax=1, origin="lower", aspect="auto")
        figure.colorbar(image, label="CKA: 1 is alike, and 0 unrelated")
        ax.set_xticks(*layer_ticks(second_layers), **_SLANTED)
        ax.set_yticks(*layer_ticks(first_layers), fontsize=8)
        ax.set(xlabel="layer of the second model", ylabel="layer of the first model")
    return figure
