"""Adapters that send the monitor's results to a logger of scalars, and to TensorBoard."""

import textwrap
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from lightning_geom.findings.finding import Finding
from lightning_geom.measurement.snapshot import Histogram, Snapshot
from lightning_geom.reporting.plots.drawings import Drawing
from lightning_geom.reporting.tables import BOUNDARY_ROWS, PAIR_ROWS, UNLABELLED_ROWS, first_middle_last
from lightning_geom.storage.audit import AuditSummary, Hardest, SplitCounts
from lightning_geom.storage.run import Run


def ratio_histograms(snapshot: Snapshot) -> Iterator[tuple[str, Histogram]]:
    """Yield the key and the histogram of each distance and angle ratio, at the first, middle and last layer."""
    layers = [layer for layer, histograms in snapshot.histograms.items() if histograms]
    for layer in first_middle_last(layers):
        histograms = snapshot.histograms[layer]
        has_labels = any(name.endswith("_inter") or name.startswith("closest") for name in histograms)
        rows = (BOUNDARY_ROWS | PAIR_ROWS) if has_labels else UNLABELLED_ROWS
        for pattern in rows.values():
            for metric in ("euclidean", "angle"):
                name = pattern.format(metric, "ratio")
                if name in histograms:
                    yield f"{name}/{layer}", histograms[name]


class Sink:
    """The adapter for a logger that takes only scalars. Subclasses also log histograms, images, tables and text.

    In every method, `step` is the position on the logger's x axis.

    Args:
        logger: A Lightning logger.
        section: The prefix of the keys that the sink makes itself, such as "geometry".
    """

    draws = False  # Whether the logger can show figures. If none can, they are not drawn.
    shows_pages = False

    def __init__(self, logger: Any, section: str) -> None:
        self.logger = logger
        self.section = section

    def measurement(self, scalars: dict[str, float], snapshot: Snapshot, step: int) -> None:
        """Log one measurement: its `scalars` by key, and the histograms of its `snapshot`."""
        self.logger.log_metrics(scalars, step=step)

    def baseline(self, scalars: dict[str, float], step: int) -> None:
        """Log the measurement of the randomly initialised network."""
        self.logger.log_metrics(scalars, step=step)

    def figures(self, run: Run, drawings: list[Drawing], scalars: dict[str, float], step: int) -> None:
        """Log the figures and tables of the run so far. A logger that has a summary also gets the latest `scalars`."""

    def page(self, html: str, step: int) -> None:
        """Log the HTML report."""

    def alert(self, new: list[Finding], step: int) -> None:
        """Notify the user of new findings."""

    def findings(self, run: Run, step: int) -> None:
        """Log all findings so far, and the monitor's warnings."""

    def hardest(self, hardest: Hardest, step: int) -> None:
        """Log the hardest samples of a boundary scan, with their neighbours."""

    def audit_counts(self, splits: list[SplitCounts], step: int) -> None:
        """Log how many samples of each split an audit has flagged."""

    def audit_samples(self, summary: AuditSummary, step: int) -> None:
        """Log the top of an audit's rankings, with pictures, texts and file names."""


class ScalarsOnly(Sink):
    """A wrapper that logs only scalars. Extra probes use it, since their histograms go only to their files.

    Args:
        inner: The sink to wrap.
    """

    def __init__(self, inner: Sink) -> None:
        super().__init__(inner.logger, inner.section)
        self._inner = inner

    def measurement(self, scalars: dict[str, float], snapshot: Snapshot, step: int) -> None:
        self._inner.measurement(scalars, Snapshot(), step)  # An empty snapshot has no histograms.


class TensorBoardSink(Sink):
    """The adapter for `TensorBoardLogger`."""

    draws = True

    def measurement(self, scalars: dict[str, float], snapshot: Snapshot, step: int) -> None:
        super().measurement(scalars, snapshot, step)
        for name, (counts, edges) in ratio_histograms(snapshot):
            centres = (edges[1:] + edges[:-1]) / 2
            self.logger.experiment.add_histogram_raw(
                f"{self.section}_histograms/{name}",
                min=edges[0],
                max=edges[-1],
                num=int(counts.sum()),
                sum=float(counts @ centres),
                sum_squares=float(counts @ centres**2),
                bucket_limits=edges[1:].tolist(),
                bucket_counts=counts.tolist(),
                global_step=step,
            )

    def figures(self, run: Run, drawings: list[Drawing], scalars: dict[str, float], step: int) -> None:
        add_image = partial(self.logger.experiment.add_image, global_step=step, dataformats="HWC")
        # Compressing an image takes as long as rendering the next, and needs no interpreter meanwhile.
        with ThreadPoolExecutor(1) as writer:
            sent = [writer.submit(add_image, f"{self.section}/{one.name}", np.asarray(one.image)) for one in drawings]
        for each in sent:
            each.result()
        self.logger.experiment.flush()

    def findings(self, run: Run, step: int) -> None:
        # TensorBoard renders text as Markdown. Indenting makes it a code block, which is shown verbatim.
        entries = [textwrap.fill(str(entry), 110) for entry in (*run.findings, *run.warnings)]
        self.logger.experiment.add_text(f"{self.section}/findings", textwrap.indent("\n\n".join(entries), "    "), step)
        self.logger.experiment.flush()
