"""The still figures for loggers, notebooks and papers, with their captions."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure
from PIL import Image

from lightning_geom.reporting.plots import depth, pairs
from lightning_geom.reporting.plots.rendering import STYLE, render_image
from lightning_geom.reporting.sources import gather_runs
from lightning_geom.reporting.tables import BOUNDARY_ROWS, PAIR_ROWS, UNLABELLED_ROWS, check_layer
from lightning_geom.storage.run import Run

_BRIEF_QUANTITIES = 3  # The paper's main ones come first.
_TITLES_AND_CAPTIONS = {
    "depth_profiles": (
        "Depth profiles",
        "Each panel follows one quantity from the input to the last layer. On a ratio, 1 means unchanged from the "
        "reference. For a boundary quantity, only the difference from its control with permuted labels is due to "
        "the classes.",
    ),
    "heat_maps": (
        "Layers over time",
        "Each row is a layer and each column a measurement. A layer also changes when those before it do. A fall of "
        "participation_ratio to 1 is a collapse, except in the last layers before a head with one or two outputs. "
        "Grey cells are undefined.",
    ),
    "angles": (
        "Angles, before and after",
        "Lines are the mean angle of pairs at the layer, and bands one standard deviation. Below the diagonal, angles "
        "shrink. The black curve is exact only for wide, dense, bias-free Gaussian layers; for other layers it is a "
        "guide.",
    ),
    "boundary_histograms": (
        "Boundary points",
        "Each sample's distance to its closest other-class and farthest same-class sample, against the same in the "
        "reference, with the layer's gain divided out (Figures 6 and 7 of the paper). Most of a shift also "
        "happens with permuted labels. Classes separate when the top row lies right of that control, and the bottom "
        "row left of it.",
    ),
    "pair_histograms": (
        "Random pairs",
        "The same comparison for ordinary pairs (Figures 8 and 9 of the paper). Classes become tighter when the "
        "bottom row lies left of the top row.",
    ),
    "mean_width": (
        "Mean width by depth",
        "The width of the data in a random direction. The raw width mostly follows the layer's gain; the normalised "
        "one falls as the data gather in clusters, and rises with a few outliers, so it is no test for a collapse. "
        "Compare only at equal probe size.",
    ),
}


@dataclass
class Drawing:
    """A figure with its name, which ends its log key, and its title and caption."""

    name: str
    title: str
    caption: str
    figure: Figure

    @cached_property
    def image(self) -> Image.Image:
        """The figure as an RGB image, rendered once for all loggers."""
        return render_image(self.figure)


def _draw_all(runs: list[Run], layer: str | None, is_brief: bool) -> Iterator[tuple[str, str, Figure | None]]:
    """Yield each figure after its kind, and the name of its run if it shows one of several runs."""
    most = _BRIEF_QUANTITIES if is_brief else None
    yield "depth_profiles", "", depth.depth_profiles(runs, most)
    for run in runs:  # Heat maps cannot be overlaid.
        run_name = run.name if len(runs) > 1 else ""
        yield "heat_maps", run_name, depth.heat_maps(run, most)
    yield "angles", "", pairs.angle_maps(runs)
    yield "boundary_histograms", "", pairs.histograms(runs, layer, BOUNDARY_ROWS, is_brief)
    pair_histograms = pairs.histograms(runs, layer, PAIR_ROWS, is_brief)
    if pair_histograms is None:
        pair_histograms = pairs.histograms(runs, layer, UNLABELLED_ROWS, is_brief)
    yield "pair_histograms", "", pair_histograms
    yield "mean_width", "", depth.mean_width(runs)


def draw_figures(runs: list[Run], layer: str | None = None, is_brief: bool = False) -> list[Drawing]:
    """Draw every still figure for which the runs have data, with the histograms at `layer` or else at the features.

    Loggers get the figures `is_brief`, with fewer panels, since each takes about 40 ms of the user's fit.
    """
    runs = [run for run in runs if run.history]
    check_layer(runs, layer)
    if not runs:
        return []
    drawings = []
    with mpl.rc_context(STYLE):
        for kind, run_name, figure in _draw_all(runs, layer, is_brief):
            if figure is None:
                continue
            title, caption = _TITLES_AND_CAPTIONS[kind]
            if run_name:
                title += f": {run_name}"
            name = f"{kind}/{run_name}".rstrip("/")
            drawings.append(Drawing(name, title, caption, figure))
    return drawings


def figures(*runs: Any, layer: str | None = None) -> dict[str, Figure]:
    """Draw the still figures of one run, or of several overlaid.

    Args:
        *runs: Each is the folder of a stored run or of a sweep, a `Run`, a `GeometryMonitor`, a `Tracker` or a
            single `Snapshot`.
        layer: The layer of the histograms. By default, the features that the head reads.

    Returns:
        Matplotlib figures by name. A figure for which the runs have no data is left out.
    """
    return {drawing.name: drawing.figure for drawing in draw_figures(gather_runs(runs).runs, layer)}
