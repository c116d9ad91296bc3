"""The self-contained HTML report."""

import base64
import math
from importlib.resources import files
from os import PathLike
from typing import Any

import jinja2

from lightning_geom.reporting.canvas import render
from lightning_geom.reporting.drawings import Drawing, as_runs, draw_figures
from lightning_geom.reporting.files import replace_file
from lightning_geom.reporting.locations import Location, RemotePath, locate
from lightning_geom.reporting.stored import Run
from lightning_geom.reporting.tables import layer_table


def write_page(path: Location, runs: list[Run], drawn: list[Drawing]) -> None:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["svg"] = lambda figure: base64.b64encode(render(figure, "svg")).decode()
    environment.filters["number"] = lambda value: "n/a" if math.isnan(value) else f"{value:.3g}"
    template = environment.from_string(files(__package__).joinpath("report.html.jinja").read_text(encoding="utf-8"))
    replace_file(path, template.render(runs=runs, drawings=drawn, layer_table=layer_table))


def write_report(*runs: Any, path: str | PathLike[str] | RemotePath, layer: str | None = None) -> None:
    """Write the report of one run, or of several overlaid, to `path`. Arguments are those of `figures`."""
    loaded = as_runs(runs)
    write_page(locate(path), loaded, draw_figures(loaded, layer))
