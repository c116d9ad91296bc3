"""Stored runs, their figures, their table and the HTML report."""

from lightning_geom.reporting.page.html import show, write_report
from lightning_geom.reporting.plots.drawings import figures
from lightning_geom.reporting.sources import table
from lightning_geom.storage.reader import load_run
from lightning_geom.storage.run import Run

__all__ = ["Run", "figures", "load_run", "show", "table", "write_report"]
