"""Turn a matplotlib figure into a file's bytes, or into an image for the loggers."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axis import Axis, Tick, XAxis
from matplotlib.backend_bases import RendererBase
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox
from PIL import Image

# The rcParams under which figures are both built and rendered.
STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.titley": 1.0,
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "svg.fonttype": "none",
    "text.usetex": False,
    "text.parse_math": True,
}
_DPI = 110
_POINTS_PER_INCH = 72


@contextmanager
def _render_settings() -> Iterator[None]:
    """Apply `STYLE`, and silence the warning for characters of a layer's name that the font lacks."""
    with mpl.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def render(figure: Figure, file_format: str) -> bytes:
    """Return the bytes of an image file that shows `figure`, in a format such as "png" or "svg"."""
    buffer = io.BytesIO()
    with _render_settings():
        figure.savefig(buffer, format=file_format, dpi=_DPI)
    return buffer.getvalue()


def _visible_ticks(axis: Axis, minor: bool) -> list[tuple[float, str]]:
    """Return the position and label of each major or minor tick that lies within the limits of `axis`."""
    positions = axis.get_ticklocs(minor=minor)
    if len(positions) == 0:
        return []
    formatter = axis.get_minor_formatter() if minor else axis.get_major_formatter()
    labels = formatter.format_ticks(list(positions))
    scale = axis.get_transform()
    low, high = sorted(scale.transform(axis.get_view_interval()))
    tolerance = 1e-10 * (high - low)
    scaled = scale.transform(np.asarray(positions, dtype=float))
    is_visible = (low - tolerance <= scaled) & (scaled <= high + tolerance)
    return [(positions[index], labels[index]) for index in np.flatnonzero(is_visible)]


def _draw_ticks(tick: Tick, ticks: list[tuple[float, str]], renderer: RendererBase, measure: bool) -> list[Bbox]:
    """Draw `tick` once for each position and label in `ticks`. With `measure`, return the labels' boxes."""
    boxes = []
    for position, label in ticks:
        tick.update_position(position)
        tick.label1.set_text(label)
        tick.label2.set_text(label)
        tick.draw(renderer)
        if measure and label and tick.label1.get_visible():
            boxes.append(tick.label1.get_window_extent(renderer))
    return boxes


def _draw_axis(axis: Axis, renderer: RendererBase) -> None:
    """Draw what `Axis.draw` draws for an axis whose ticks share one style, with its label at the left or bottom.

    `Axis.draw` builds five artists for each tick, also for those outside the limits, and locates and measures all
    ticks again to place the axis label. This moves a single tick along instead.
    """
    major_ticks = _visible_ticks(axis, minor=False)
    if major_ticks and axis.get_major_formatter().get_offset():
        # A common factor such as "1e6" is rare, so its placement is left to matplotlib.
        type(axis).draw(axis, renderer)
        return
    has_label = bool(axis.label.get_text())
    boxes = _draw_ticks(axis.majorTicks[0], major_ticks, renderer, measure=has_label)
    if minor_ticks := _visible_ticks(axis, minor=True):
        boxes += _draw_ticks(axis.minorTicks[0], minor_ticks, renderer, measure=has_label)
    if has_label:
        # A label's distance from its axis is in pixels, and its position along the axis is a fraction.
        occupied = Bbox.union([axis.axes.bbox, *boxes])
        padding = axis.labelpad * _DPI / _POINTS_PER_INCH
        if isinstance(axis, XAxis):
            axis.label.set_y(occupied.y0 - padding)
        else:
            axis.label.set_x(occupied.x0 - padding)
        axis.label.draw(renderer)


def render_image(figure: Figure) -> Image.Image:
    """Return the pixels of `render(figure, "png")`, but faster. It changes the figure, so no user may hold that.

    Loggers encode an image themselves, so this skips the PNG file. It also draws the ticks in a cheaper way.
    """
    for panel in figure.axes:
        # The colour bars are child axes.
        for axes in (panel, *panel.child_axes):
            for axis in (axes.xaxis, axes.yaxis):
                axis.draw = partial(_draw_axis, axis)  # type: ignore[method-assign]
    figure.set_dpi(_DPI)
    canvas = FigureCanvasAgg(figure)
    with _render_settings():
        canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
