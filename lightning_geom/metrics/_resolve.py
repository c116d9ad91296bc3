"""From the argument `metrics` to quantities. Any torchmetrics metric becomes one here, so the engine knows no other."""

import inspect
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torchmetrics import Metric, MetricCollection

from lightning_geom import metrics
from lightning_geom._errors import is_out_of_memory, unknown
from lightning_geom.functional._spectrum import rows_with
from lightning_geom.metrics._base import GeometryMetric
from lightning_geom.metrics._registry import REGISTRY, LayerView, Quantities

Metrics = str | Metric | Iterable[str | Metric] | None

_CLASSES: list[type[GeometryMetric]] = [getattr(metrics, name) for name in metrics.__all__]


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()


def _run_metric(template: Metric, needs: tuple[str, ...], layer: LayerView) -> Mapping[str, Any]:
    other = layer.partner if "partner" in needs else layer.reference
    rows, reference = layer.rows, None if other is None else other.rows
    labels = layer.targets if "targets" in needs else layer.labels
    if "start" in needs:
        if layer.start_gram is None:
            return {}
        reference = rows_with(layer.start_gram)
    metric = template.clone().to(rows.device)
    metric.reset()
    # All rows are here already, and the other ranks are not listening.
    metric.distributed_available_fn = lambda: False
    metric.dist_sync_on_step = False
    indices = torch.arange(len(rows), device=rows.device)
    offered = {"features": rows, "reference": reference, "labels": labels, "indices": indices}
    parameters = inspect.signature(type(metric).update).parameters
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    try:
        given = {name: value for name, value in offered.items() if takes_all or name in parameters}
        if not (isinstance(metric, GeometryMetric) and metric._fill(layer)):
            metric.update(**given)
        result = metric.compute()
    except Exception as error:
        if layer.reference is None and not is_out_of_memory(error):
            return {}  # An input has no reference, which is no fault of a metric that needs one.
        raise
    return result if isinstance(result, Mapping) else {_snake_case(type(metric).__name__): result}


def _from_metric(metric: Metric) -> Quantities:
    title = type(metric).__name__
    if not isinstance(metric, GeometryMetric):
        return Quantities(title, partial(_run_metric, metric, ()), (), is_registered=False)
    methods = (type(metric).update, type(metric).compute)
    if all(method.__module__.startswith(metrics.__name__) for method in methods):
        return replace(metric._configured(), title=title)
    registered = metric._registered
    function = partial(_run_metric, metric, registered.needs)
    return replace(registered, title=title, function=function, is_registered=False, stacks=False)


def _by_name() -> dict[str, Quantities]:
    spellings = {name: kind._registered for kind in _CLASSES for name in (_snake_case(kind.__name__), kind.__name__)}
    return spellings | REGISTRY


def resolve_metrics(requested: Metrics) -> list[Quantities]:
    """Names of metrics and quantities, `"default"`, and instances. A built-in instance replaces its name."""
    if isinstance(requested, MetricCollection):
        requested = list(requested.values())
    items = [requested or "default"] if requested is None or isinstance(requested, str) else requested
    named: dict[tuple[str, ...], Quantities] = {}
    given: list[Metric] = []
    for item in [items] if isinstance(items, Metric) else items:
        if isinstance(item, Metric):
            given.append(item)
        elif isinstance(item, Quantities):  # A checkpoint's hyperparameters may hold these.
            named[item.names or (item.title,)] = item
        elif not isinstance(item, str):
            raise TypeError(f"`metrics` takes names and `torchmetrics.Metric` instances, got {item!r}.")
        elif item == "default":
            named |= {e.names: named.get(e.names, e) for e in REGISTRY.values() if e.default}
        elif (entry := _by_name().get(item)) is not None:
            named[entry.names] = replace(entry, is_named=True)
        else:
            raise ValueError(unknown("metric or quantity", item, ["default", *_by_name()]))
    replaced = [
        metric._registered.names for metric in given if isinstance(metric, GeometryMetric) and type(metric) in _CLASSES
    ]
    if len(set(replaced)) < len(replaced):
        raise ValueError("`metrics` holds one built-in metric twice, so their names would clash. Use two monitors.")
    found = [entry for names, entry in named.items() if names not in replaced] + [_from_metric(m) for m in given]
    if not found:
        raise ValueError("`metrics` is empty. Name at least one metric, or pass None for the default ones.")
    return found
