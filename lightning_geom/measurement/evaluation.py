"""From rows to a snapshot."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_geom._errors import ProbeError
from lightning_geom.functional._arithmetic import full_precision
from lightning_geom.functional._cloud import PointCloud
from lightning_geom.functional._labels import label_codes
from lightning_geom.functional._quantities import Geometry, Samples
from lightning_geom.functional._statistics import Findings, histogram
from lightning_geom.measurement.catalogue import is_builtin, snake_case
from lightning_geom.measurement.options import Options
from lightning_geom.measurement.snapshot import Histogram, Snapshot
from lightning_geom.measurement.start import pack_start, unpack_start
from lightning_geom.metrics import CKAToStart
from lightning_geom.metrics._base import LayerView
from lightning_geom.probing.names import INPUT
from lightning_geom.probing.sketch import Sketch

# Called with what went wrong, and the error if there was one. It may raise.
OnFault = Callable[[str, Exception | None], None]


def _run_users_metric(template: Metric, view: LayerView, labels: Tensor | None) -> Findings:
    rows = view.layer.cloud.rows
    metric = template.clone().to(rows.device)
    metric.reset()
    # All rows are here already, and the other ranks are not listening.
    metric.distributed_available_fn = lambda: False
    metric.dist_sync_on_step = False
    offered = {
        "features": rows,
        "reference": None if view.reference is None else view.reference.cloud.rows,
        "labels": labels,
        "indices": torch.arange(len(rows), device=rows.device),
    }
    parameters = inspect.signature(type(metric).update).parameters
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    # Copies, so that a metric that works in place cannot spoil the others.
    metric.update(**{k: v if v is None else v.clone() for k, v in offered.items() if takes_all or k in parameters})
    result = metric.compute()
    values = result if isinstance(result, Mapping) else {snake_case(type(metric).__name__): result}
    for name, value in values.items():
        if torch.as_tensor(value).numel() != 1:
            raise ProbeError(f"`compute` must return scalars, but {name} has shape {tuple(value.shape)}.")
    return Findings({str(name): torch.as_tensor(value).reshape(()) for name, value in values.items()})


class Evaluator:
    """Holds what lasts from one measurement of a probe to the next: classes, pairs, the input and the start."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.start: dict[str, Tensor] = {}
        self._samples: Samples | None = None
        self._labels: Tensor | None = None
        self._input: Geometry | None = None

    def _prepare(self, rows: Tensor, classes: list[Any] | None) -> Samples:
        if self._samples is None:
            if classes is not None:
                # Strings become 0, 1, 2, ... for users' metrics.
                numbers = {name: number for number, name in enumerate(sorted(set(classes)))}
                self._labels = label_codes([numbers[c] if isinstance(c, str) else c for c in classes], rows)
            self._samples = Samples(len(rows), self._labels, rows.device, self.options.seed)
        return self._samples

    def _geometry(self, name: str, rows: Tensor, samples: Samples, sketch: Sketch | None) -> Geometry:
        if sketch is not None and rows.shape[1] > sketch.width:
            rows = sketch.into(rows.new_empty(len(rows), sketch.width), rows)
        if name != INPUT:
            return Geometry(PointCloud(rows), samples)
        # An embedding that serves as the input does change.
        if self._input is None or not torch.equal(self._input.cloud.rows, rows):
            self._input = Geometry(PointCloud(rows), samples)
        return self._input

    def _findings(self, name: str, view: LayerView, on_fault: OnFault) -> list[Findings]:
        results = []
        for metric in self.options.metrics:
            needs = getattr(metric, "_needs", ())
            if isinstance(metric, CKAToStart) and is_builtin(metric):
                needs = ()
            if ("labels" in needs and self._labels is None) or ("reference" in needs and view.reference is None):
                continue
            if is_builtin(metric):
                results.append(metric._evaluate(view))
                continue
            try:
                results.append(_run_users_metric(metric, view, self._labels))
            except Exception as error:
                # The input has no reference, which is no fault of a metric that needs one.
                if name != INPUT:
                    on_fault(f"The metric {type(metric).__name__} failed", error)
        return results

    @full_precision()
    def evaluate(
        self, rows: dict[str, Tensor], classes: list[Any] | None, sketch: Sketch | None, on_fault: OnFault
    ) -> Snapshot:
        """Consumes `rows`, so that each layer's memory is freed as soon as it is done."""
        samples = self._prepare(rows[INPUT], classes)
        snapshot = Snapshot(samples=samples.count)
        fixed = self.options.reference_layer or INPUT
        reference = self._geometry(fixed, rows[fixed], samples, sketch)
        # Hamming distortion must not see a sketch on either side.
        exact = Geometry(PointCloud(rows[fixed]), samples) if rows[fixed] is not reference.cloud.rows else reference
        wants_start = any(type(metric) is CKAToStart for metric in self.options.metrics)
        broken, dead = [], []
        for name in list(rows):
            unsketched = rows.pop(name)
            layer = reference if name == fixed else self._geometry(name, unsketched, samples, sketch)
            if not layer.cloud.finite:
                broken.append(name)
            elif layer.cloud.radius == 0:
                dead.append(name)
            start = None
            if wants_start:
                if name not in self.start:
                    self.start[name] = pack_start(layer.cloud)
                start = unpack_start(self.start[name], unsketched.device)
            compared = (None, None) if name == INPUT else (reference, exact)
            view = LayerView(layer, compared[0], start, unsketched, compared[1])
            _record(snapshot, name, self._findings(name, view, on_fault))
            if self.options.reference == "previous":
                reference = layer
                exact = layer if unsketched is layer.cloud.rows else Geometry(PointCloud(unsketched), samples)
        if broken:
            on_fault(f"NaN or infinite activations: the quantities of {', '.join(broken)} are NaN", None)
        if dead:
            on_fault(f"Dead layer: every sample has the same output at {', '.join(dead)}, so ratios are NaN", None)
        return snapshot


def _record(snapshot: Snapshot, layer: str, results: list[Findings]) -> None:
    scalars, histograms, skipped = (
        snapshot.scalars.setdefault(layer, {}),
        snapshot.histograms.setdefault(layer, {}),
        snapshot.skipped.setdefault(layer, {}),
    )
    for found in results:
        for name, value in found.scalars.items():
            free = name
            while free in scalars:  # A user's metric must not overwrite another quantity.
                free += "_own"
            scalars[free] = float(value)
            skipped[free] = found.skipped.get(name, 0)
        for name, values in found.distributions.items():
            counts, edges = histogram(values)
            histograms[name] = Histogram(counts.numpy().copy(), edges.numpy().copy())
        if found.angle_map is not None:
            snapshot.angle_maps[layer] = found.angle_map.numpy().copy()
