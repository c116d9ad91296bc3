"""The self-contained HTML report."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from html import escape
from importlib.metadata import distribution
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from lightning_geom.reporting.noise import rounded, standard_error
from lightning_geom.reporting.page.data import page_data
from lightning_geom.reporting.page.differences import overlay, probe_sentences, trouble
from lightning_geom.reporting.page.explanations import explain, looked_for
from lightning_geom.reporting.page.mistakes import mistakes
from lightning_geom.reporting.sources import gather_runs
from lightning_geom.reporting.summary import first_steps, verdict
from lightning_geom.reporting.tables import check_layer, grouped_checks, layer_table, short_number
from lightning_geom.storage.files import GivenPath, locate, replace_file
from lightning_geom.storage.run import RUNNING, Run

_CHART_SCRIPTS = (
    "charts.js",
    "chart_tools.js",
    "selection.js",
    "curves.js",
    "maps.js",
    "pairs.js",
    "address.js",
    "report.js",
)


def _with_extra_probes(runs: list[Run]) -> list[Run]:
    """Return the runs that have measurements, each followed by its extra probes that are not in `runs` already."""
    given_folders = {run.folder for run in runs if run.folder}
    expanded = []
    for run in runs:
        expanded.append(run)
        prefix = f"{run.name}, probe " if len(runs) > 1 else "probe "
        for probe in run.probes.values():
            if probe.folder not in given_folders:
                expanded.append(replace(probe, name=prefix + probe.name))
    return [run for run in expanded if run.history]


def _description_items(run: Run) -> list[tuple[str, str]]:
    """Return the name and the text of each line "name: text" in the run's description."""
    items = []
    for line in run.description.splitlines():
        if ":" in line:
            name, text = line.split(":", 1)
            items.append((name.strip(), text.strip()))
    return items


def _read_resource(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _read_bokeh_script(name: str) -> str:
    """Read one of Bokeh's scripts without importing Bokeh, which is slow and changes the warning filters."""
    path = distribution("bokeh").locate_file(f"bokeh/server/static/js/{name}.min.js")
    return Path(str(path)).read_text(encoding="utf-8")


def _scripts() -> list[str]:
    """Return the page's scripts in order. The overview comes before Bokeh, so that it shows while Bokeh loads."""
    scripts = [_read_resource(name) for name in ("shared.js", "runs.js", "overview.js")]
    scripts += [_read_bokeh_script(name) for name in ("bokeh", "bokeh-api")]
    scripts += [_read_resource(name) for name in _CHART_SCRIPTS]
    return scripts


def render_page(runs: list[Run], layer: str | None = None, left_out: Sequence[str] = ()) -> str:
    """Return the HTML report of these runs, with all its scripts and data inside.

    It opens at `layer`, or else at the features. `left_out` has a sentence for each run that could not be read.
    """
    check_layer(runs, layer)
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_read_resource),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters["number"] = short_number
    environment.filters["as_dict"] = vars
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters["measured"] = lambda value, name, samples: rounded(value, standard_error(name, value, samples))
    plotted_runs, compared = _with_extra_probes(runs), overlay(runs)
    probes = {run.name for run in plotted_runs} - {run.name for run in runs}
    ranked = [run.name for run in compared.compared] if compared else []
    return environment.get_template("report.html.jinja").render(
        runs=runs,
        overlay=compared,
        probe_sentences=probe_sentences,
        mistakes={run.name: mistakes(run) for run in plotted_runs},
        plotted_runs=plotted_runs,
        # A run that writes its own report is still running as a matter of course.
        troubles=[*left_out, *(trouble(run) for run in runs if len(runs) > 1 or run.status != RUNNING)],
        explain=explain,
        looked_for=looked_for,
        verdict=verdict,
        first_steps=first_steps,
        data=page_data(plotted_runs, layer, probes, ranked) if plotted_runs else None,
        layer_table=layer_table,
        grouped_checks=grouped_checks,
        description_items=_description_items,
        style=_read_resource("report.css"),
        scripts=_scripts(),
        audit_script=_read_resource("audit.js"),
    )


def write_report(*runs: Any, path: GivenPath, layer: str | None = None) -> None:
    """Write the HTML report of one run, or of several overlaid.

    Args:
        *runs: Each is the folder of a stored run or of a sweep, a `Run`, a `GeometryMonitor`, a `Tracker` or a
            single `Snapshot`.
        path: The file to write, as a local path or an fsspec URL.
        layer: The layer that is selected when the page opens. By default, the features that the head reads.
    """
    found = gather_runs(runs)
    replace_file(locate(path), render_page(found.runs, layer, found.left_out))


@dataclass(frozen=True)
class InlineReport:
    """A report that a notebook displays."""

    page: str = field(repr=False)
    height: int

    def _repr_html_(self) -> str:
        # The frame keeps the page's styles and scripts apart from the notebook's.
        style = f"width: 100%; height: {self.height:d}px; border: 0; background: #fff"
        allowed = "allow-scripts allow-downloads allow-popups"
        return f'<iframe sandbox="{allowed}" style="{style}" srcdoc="{escape(self.page)}"></iframe>'


def show(*runs: Any, layer: str | None = None, height: int = 800) -> InlineReport:
    """Return the report of one run, or of several overlaid, for a notebook to display.

    Args:
        *runs: As for `write_report`.
        layer: The layer that is selected at first.
        height: Of the frame, in pixels.
    """
    found = gather_runs(runs)
    return InlineReport(render_page(found.runs, layer, found.left_out), int(height))
