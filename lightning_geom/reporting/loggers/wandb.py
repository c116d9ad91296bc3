"""Sending the monitor's results to Weights & Biases."""

import base64
import io
import math
from dataclasses import asdict
from typing import Any

from PIL import Image

from lightning_geom.findings.finding import Finding
from lightning_geom.measurement.readings import value
from lightning_geom.measurement.snapshot import Snapshot
from lightning_geom.reporting.loggers.sinks import Sink, ratio_histograms
from lightning_geom.reporting.plots.drawings import Drawing
from lightning_geom.reporting.tables import (
    layer_table,
    layers_of,
    shown_quantities,
    subsample_history,
)
from lightning_geom.storage.audit import AuditSummary, ClosePair, Example, Hardest, SplitCounts
from lightning_geom.storage.run import Run

_MAX_CHART_STEPS = 100


class WandbSink(Sink):
    """The adapter for `WandbLogger`.

    Media also go through `log_metrics`, which adds Lightning's step and never sets W&B's own.

    Args:
        axis: The key under which the logger gives that step.
    """

    draws = True
    shows_pages = True

    def __init__(self, logger: Any, section: str, axis: str = "trainer/global_step") -> None:
        import wandb

        super().__init__(logger, section)
        self.wandb = wandb
        self._axis = axis
        self._has_step_metric = False

    def _log(self, values: dict[str, Any], step: int) -> None:
        """Log `values` against the same x axis as the loss."""
        # With `sync_tensorboard`, Lightning logs no step, and W&B plots the loss against TensorBoard's "global_step".
        syncs_tensorboard = self.logger.experiment.settings.sync_tensorboard
        if not self._has_step_metric:
            # Lightning defines the step metric only for runs that it created itself.
            step_metric = "global_step" if syncs_tensorboard else self._axis
            self.logger.experiment.define_metric("geom*", step_metric=step_metric)
            self._has_step_metric = True
        if syncs_tensorboard:
            values = values | {"global_step": step, self._axis: step}
        self.logger.log_metrics(values, step=step)

    def measurement(self, scalars: dict[str, float], snapshot: Snapshot, step: int) -> None:
        histograms = {
            f"{self.section}_histograms/{name}": self.wandb.Histogram(np_histogram=(counts.tolist(), edges.tolist()))
            for name, (counts, edges) in ratio_histograms(snapshot)
        }
        self._log(scalars | histograms, step)

    def baseline(self, scalars: dict[str, float], step: int) -> None:
        # These go to the summary, because each logged value would get a panel with a single point.
        self.logger.experiment.summary.update(scalars)

    def _chart(self, run: Run, quantity: str) -> Any:
        """Return a line chart of `quantity` against the step, with a line for each layer."""
        history = subsample_history(run, _MAX_CHART_STEPS)
        layers = [
            layer
            for layer in layers_of([run])
            if any(quantity in snapshot.scalars.get(layer, {}) for snapshot in history)
        ]
        # W&B sorts a legend by name, so a number keeps the depth order.
        keys = [f"{depth:02d} {layer}" for depth, layer in enumerate(layers)]
        lines = [[_none_if_not_finite(value(snapshot, layer, quantity)) for snapshot in history] for layer in layers]
        steps = [snapshot.step for snapshot in history]
        return self.wandb.plot.line_series(steps, lines, keys, title=quantity, xname="step")

    def figures(self, run: Run, drawings: list[Drawing], scalars: dict[str, float], step: int) -> None:
        columns, rows = layer_table(run)
        rows = [[_none_if_not_finite(cell) for cell in row] for row in rows]
        table = self.wandb.Table(columns=list(columns), data=rows)
        media: dict[str, Any] = {f"{self.section}/layers": table}
        for drawing in drawings:
            media[f"{self.section}/{drawing.name}"] = self.wandb.Image(drawing.image, caption=drawing.caption)
        for quantity in shown_quantities([run]):
            # A chart's key becomes the name of an artifact, which has a limit of 128 characters.
            media[f"{self.section}_charts/{quantity[:48]}"] = self._chart(run, quantity)
        self._log(media, step)
        self.logger.experiment.summary.update(scalars)

    def page(self, html: str, step: int) -> None:
        self._log({f"{self.section}/report": self.wandb.Html(html, inject=False)}, step)

    def alert(self, new: list[Finding], step: int) -> None:
        for finding in new:
            # W&B refuses a title of 64 characters or more, and a text of over 4,096.
            self.logger.experiment.alert(title=finding.title[:63], text=str(finding)[:4096], level="WARN")

    def findings(self, run: Run, step: int) -> None:
        columns: list[str | int] = ["kind", "layers", "step", "resolved_step", "message"]
        rows: list[list[Any]] = [
            [finding.kind, ", ".join(finding.layers), finding.step, finding.resolved_step, finding.message]
            for finding in run.findings
        ]
        rows += [["warning", "", None, None, text] for text in run.warnings]
        self._log({f"{self.section}/findings": self.wandb.Table(columns=columns, data=rows)}, step)

    def _example_cells(self, example: Example) -> list[Any]:
        """Return the index, label and image of a sample, as cells of a table."""
        image = None
        if encoded := example.png or example.jpeg:
            image = self.wandb.Image(Image.open(io.BytesIO(base64.b64decode(encoded))))
        return [example.index, example.label, image]

    def hardest(self, hardest: Hardest, step: int) -> None:
        columns: list[str | int] = ["score"]
        for prefix in ("", "closest_inter_", "farthest_intra_"):
            columns += [f"{prefix}index", f"{prefix}label", f"{prefix}image"]
        rows = []
        for hard_sample in hardest.samples:
            row: list[Any] = [hard_sample.score]
            for example in (hard_sample.sample, hard_sample.closest_inter, hard_sample.farthest_intra):
                row += self._example_cells(example)
            rows.append(row)
        self._log({f"{self.section}/hardest_samples": self.wandb.Table(columns=columns, data=rows)}, step)

    def _sample_cells(self, example: Example, prefix: str = "") -> dict[str, Any]:
        index, label, image = self._example_cells(example)
        cells = {
            "split": example.split,
            "index": index,
            "label": label,
            "image": image,
            "text": example.text,
            "file": example.file,
        }
        return {prefix + name: cell for name, cell in cells.items()}

    def _pair_cells(self, pair: ClosePair) -> dict[str, Any]:
        sides = self._sample_cells(pair.sample) | self._sample_cells(pair.other, "other_")
        return {"is_flagged": pair.is_flagged, "score": pair.score, **sides, "group_size": pair.size}

    def audit_counts(self, splits: list[SplitCounts], step: int) -> None:
        self._log_audit_tables({"counts": [asdict(split) for split in splits]}, step)

    def audit_samples(self, summary: AuditSummary, step: int) -> None:
        rows_by_table = {
            "label_errors": [
                {"probability": card.probability, "suggested_label": card.suggested, **self._sample_cells(card.sample)}
                for card in summary.labels
            ],
            "confused_classes": [
                {"first": pair.names[0], "second": pair.names[1], "count": sum(pair.counts)}
                for pair in summary.confused
            ],
            "duplicates": list(map(self._pair_cells, summary.duplicates)),
            "leaks": list(map(self._pair_cells, summary.leaks)),
        }
        self._log_audit_tables(rows_by_table, step)

    def _log_audit_tables(self, rows_by_table: dict[str, list[dict[str, Any]]], step: int) -> None:
        tables = {
            f"{self.section}_audit/{name}": self.wandb.Table(
                columns=list(rows[0]), data=[list(row.values()) for row in rows]
            )
            for name, rows in rows_by_table.items()
            if rows
        }
        self._log(tables, step)


def _none_if_not_finite(cell: Any) -> Any:
    """Replace NaN and infinity by `None`, which is an empty cell in a W&B table."""
    if isinstance(cell, float) and not math.isfinite(cell):
        return None
    return cell
