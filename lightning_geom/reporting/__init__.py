"""Stored runs, their figures and the HTML report."""

from lightning_geom.reporting.drawings import figures
from lightning_geom.reporting.html import write_report
from lightning_geom.reporting.stored import Run, load_run

__all__ = ["Run", "figures", "load_run", "write_report"]
