"""The self-contained HTML report."""

from dataclasses import replace
from importlib.metadata import distribution
from importlib.resources import files
from os import PathLike
from pathlib import Path
from typing import Any

import jinja2

from lightning_geom.reporting.files import replace_file
from lightning_geom.reporting.locations import RemotePath, locate
from lightning_geom.reporting.page_data import page_data
from lightning_geom.reporting.stored import Run
from lightning_geom.reporting.tables import as_runs, check_layer, layer_table, short_number


def _with_probes(runs: list[Run]) -> list[Run]:
    """Each run, and then its further probes, unless those were given as runs of their own."""
    found, folders = [], {run.folder for run in runs if run.folder}
    for run in runs:
        probes = [probe for probe in run.probes.values() if probe.folder not in folders]
        prefix = f"{run.name}, probe " if len(runs) > 1 else "probe "
        found += [run, *(replace(probe, name=prefix + probe.name) for probe in probes)]
    return [run for run in found if run.history]


def _description(run: Run) -> list[list[str]]:
    return [[part.strip() for part in line.split(":", 1)] for line in run.description.splitlines() if ":" in line]


def _source(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _bokeh(name: str) -> str:
    """Found without importing Bokeh, which is slow and changes the process's warning filters."""
    path = distribution("bokeh").locate_file(f"bokeh/server/static/js/{name}.min.js")
    return Path(str(path)).read_text(encoding="utf-8")


def _scripts() -> list[str]:
    """The overview comes first, so that it shows while the rest loads."""
    first = map(_source, ("shared.js", "overview.js"))
    last = map(_source, ("charts.js", "maps.js", "pairs.js", "report.js"))
    return [*first, _bokeh("bokeh"), _bokeh("bokeh-api"), *last]


def render_page(runs: list[Run], layer: str | None = None) -> str:
    check_layer(runs, layer)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["number"] = short_number
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    series = _with_probes(runs)
    return environment.from_string(_source("report.html.jinja")).render(
        runs=runs,
        data=page_data(series, layer) if series else None,
        layer_table=layer_table,
        description=_description,
        style=_source("report.css"),
        scripts=_scripts(),
    )


def write_report(*runs: Any, path: str | PathLike[str] | RemotePath, layer: str | None = None) -> None:
    """Write the report of one run, or of several overlaid, to `path`. Arguments are those of `figures`."""
    replace_file(locate(path), render_page(as_runs(runs), layer))
