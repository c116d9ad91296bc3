"""`measure`: one snapshot, with no Trainer."""

import warnings
from typing import Any

from torch import nn

from lightning_geom._errors import GeometryWarning
from lightning_geom.measurement.measurer import Measurer
from lightning_geom.measurement.options import (
    MAX_FEATURES,
    MAX_MEMORY_GIB,
    PROBE_SIZE,
    Layers,
    Metrics,
    Options,
    reject_unknown,
)
from lightning_geom.measurement.snapshot import Snapshot
from lightning_geom.probing.calling import ForwardFn
from lightning_geom.probing.labels import LabelFn
from lightning_geom.probing.pooling import Pooling
from lightning_geom.probing.probe import draw_probe
from lightning_geom.probing.runtime import Runtime


def _raise_or_warn(what: str, error: Exception | None) -> None:
    if error is not None:
        raise error
    warnings.warn(what, GeometryWarning, stacklevel=2)


def measure(
    model: nn.Module,
    data: Any,
    *,
    layers: Layers = None,
    metrics: Metrics = None,
    probe_size: int = PROBE_SIZE,
    reference: str = "input",
    forward_fn: ForwardFn | None = None,
    label_fn: LabelFn | None = None,
    pooling: Pooling = None,
    max_features: int | None = MAX_FEATURES,
    max_memory_gib: float = MAX_MEMORY_GIB,
    seed: int = 0,
    **unknown: Any,
) -> Snapshot:
    """Measure `model` once on `data`: a batch such as `(x, y)`, a Dataset or a DataLoader.

    The options are those of `GeometryMonitor`. The model runs in evaluation mode on its own device, and is
    left as it was. Errors are raised; NaN activations and dead layers give a `GeometryWarning`.

    >>> import torch
    >>> model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 2))
    >>> snapshot = measure(model, (torch.randn(100, 8), torch.randint(2, (100,))))
    >>> list(snapshot.scalars), snapshot.scalars["1"]["angle_ratio"] < 1
    (['input', '1'], True)
    """
    reject_unknown(measure, unknown)
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` must be a `torch.nn.Module`, got {type(model).__name__}.")
    options = Options(
        layers=layers,
        metrics=metrics,
        probe_size=probe_size,
        reference=reference,
        forward_fn=forward_fn,
        label_fn=label_fn,
        pooling=pooling,
        max_features=max_features,
        max_memory_gib=max_memory_gib,
        seed=seed,
    )
    runtime = Runtime(model)
    options.check_model(runtime.model)
    probe = draw_probe(data, probe_size, seed, label_fn, "`data`")
    return Measurer(options, probe).measure(runtime, _raise_or_warn)
