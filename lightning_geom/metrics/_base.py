"""The state that every metric keeps, and the path from that state to its quantities."""

import math
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.metric import CompositionalMetric
from torchmetrics.utilities import dim_zero_cat

from lightning_geom._errors import unknown
from lightning_geom.functional._arithmetic import as_rows, check_same_rows, full_precision
from lightning_geom.functional._cloud import PointCloud
from lightning_geom.functional._labels import Labels, label_codes
from lightning_geom.functional._quantities import Geometry, Samples
from lightning_geom.metrics._registry import LayerView, Quantities


def _pick(name: str, values: dict[str, Tensor]) -> Tensor:
    return values[name]


class OneQuantity(CompositionalMetric):
    """Its result is a tensor, as `self.log` demands. Unlike torchmetrics' own indexing, it can be pickled."""

    def __init__(self, metric: Metric, name: str) -> None:
        super().__init__(partial(_pick, name), metric, None)
        self._name = name

    def compute(self) -> Any:
        # Lightning reads the result from here, where the parent class does not put it.
        self._computed = super().compute()
        return self._computed

    def reset(self) -> None:
        super().reset()
        self._computed = self._forward_cache = None

    def __repr__(self) -> str:
        return f"{self.metric_a!r}[{self._name!r}]"


def gather_uneven(tensor: Tensor, group: Any = None) -> list[Tensor]:
    """A `dist_sync_fn`. The stock one aborts the process when an empty rank's shape or dtype differs."""
    layouts: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(layouts, (tuple(tensor.shape), tensor.dtype), group=group)
    device = torch.device("cuda", torch.cuda.current_device()) if dist.get_backend(group) == "nccl" else tensor.device
    parts = []
    for rank, (shape, dtype) in enumerate(layouts):
        if shape[0] == 0:
            continue
        own = rank == dist.get_rank(group)
        part = tensor.to(device).contiguous() if own else torch.empty(shape, dtype=dtype, device=device)
        dist.broadcast(part, group=group, group_src=rank)
        parts.append(part.to(tensor.device))
    return parts or [tensor]


_STATES = ("features", "reference", "labels", "indices")
# The argument of `update` that meets each need.
_ARGUMENTS = {
    "reference": "reference",
    "start": "reference",
    "partner": "reference",
    "labels": "labels",
    "targets": "labels",
}


class GeometryMetric(Metric):
    """Keeps the rows that it is given, so that `compute` covers pairs across batches and ranks."""

    is_differentiable = False
    higher_is_better = None
    full_state_update = False

    _registered: ClassVar[Quantities]

    def __init__(self, *, seed: int = 0, **kwargs: Any) -> None:
        kwargs.setdefault("dist_sync_fn", gather_uneven)
        super().__init__(**kwargs)
        self.seed = seed
        for name in _STATES:
            self.add_state(name, default=[], dist_reduce_fx="cat")

    def _options(self) -> dict[str, Any]:
        """Keyword arguments for the registered function."""
        return {}

    def _configured(self) -> Quantities:
        return replace(self._registered, function=partial(self._registered.function, **self._options()))

    def update(
        self,
        features: Tensor,
        reference: Tensor | None = None,
        labels: Labels | None = None,
        indices: Tensor | None = None,
    ) -> None:
        """Add a batch: `features` and `reference` of shape (N, ...), and N `labels` and `indices`.

        `indices` identify rows: with them, a repeated row counts once and arrival order does not matter.
        """
        batch = self._checked(features, reference, labels, indices)
        if len(features):
            self._store(batch)

    def _checked(
        self, features: Tensor, reference: Tensor | None, labels: Labels | None, indices: Tensor | None
    ) -> dict[str, Tensor]:
        batch = {"features": (rows := as_rows(features, "features"))}
        self._check_needs({"reference": reference, "labels": labels})
        if reference is not None:
            batch["reference"] = as_rows(reference, "reference").to(rows.device)
            check_same_rows(features, reference, "reference")
        if labels is not None:
            batch["labels"] = self._encoded(labels, rows)
        if indices is not None:
            batch["indices"] = (
                torch.as_tensor(indices, device=getattr(indices, "device", "cpu")).to(rows.device, torch.long).flatten()
            )
            check_same_rows(features, batch["indices"], "indices")
        return batch

    def _fill(self, layer: LayerView) -> bool:
        """Take the state from a measured layer, for a metric that needs more than its rows. False if it does not."""
        return False

    def _encoded(self, labels: Any, rows: Tensor) -> Tensor:
        return label_codes(labels, rows)

    def _check_needs(self, given: dict[str, Any]) -> None:
        for name in (_ARGUMENTS[need] for need in self._registered.needs if need in _ARGUMENTS):
            if given[name] is None:
                raise ValueError(f"{type(self).__name__} needs `{name}`: call `update(features, {name}=...)`.")

    def _store(self, batch: dict[str, Tensor]) -> None:
        for name, value in batch.items():
            if (state := getattr(self, name)) and state[0].shape[1:] != value.shape[1:]:
                raise ValueError(
                    f"`{name}` has shape {tuple(value.shape)} once flattened, and an earlier batch had "
                    f"{tuple(state[0].shape)}. Pool to one width, or call `reset()` first."
                )
        for name, value in batch.items():
            # A copy, since the next in-place operation may overwrite the caller's tensor.
            getattr(self, name).append(value.clone())

    def _rows(self) -> dict[str, Tensor]:
        """The stored rows, each index once and in index order."""
        rows = {name: dim_zero_cat(state) for name in _STATES if len(state := getattr(self, name))}
        for name, value in rows.items():
            if len(value) != len(rows["features"]):
                raise ValueError(
                    f"`{name}` came with {len(value)} of {len(rows['features'])} rows. Pass it in every `update`."
                )
        if "indices" in rows:
            ordered, order = rows["indices"].sort(stable=True)
            sizes = ordered.unique_consecutive(return_counts=True)[1]
            rows = {name: value[order[sizes.cumsum(0) - sizes]] for name, value in rows.items()}
        return rows

    def _undefined(self) -> dict[str, Tensor]:
        return {name: torch.tensor(math.nan, device=self.device) for name in self._registered.names}

    def compute(self) -> dict[str, Tensor]:
        """Each quantity as a scalar tensor, over all rows seen on all ranks."""
        rows = self._rows()
        if not rows:
            return self._undefined()
        self._check_needs({name: rows.get(name) for name in _STATES})
        with full_precision():
            found = self._configured().evaluate(self._view(rows))
        return {name: value.to(rows["features"].dtype) for name, value in found.scalars.items()}

    def _samples(self, rows: dict[str, Tensor]) -> Samples:
        return Samples(len(rows["features"]), rows.get("labels"), rows["features"].device, self.seed)

    def _view(self, rows: dict[str, Tensor]) -> LayerView:
        samples = self._samples(rows)
        geometry = Geometry(PointCloud(rows["features"]), samples)
        if "reference" not in rows:
            return LayerView(geometry)
        other = LayerView(Geometry(PointCloud(rows["reference"]), samples))
        return LayerView(geometry, reference=other, _start=other._geometry.cloud, partner=other)

    def __getitem__(self, name: str) -> Metric:  # type: ignore[override]
        """One quantity as a metric of its own, which `self.log` accepts. It shares this metric's rows."""
        if name not in self._registered.names:
            raise KeyError(unknown("quantity", name, self._registered.names))
        return OneQuantity(self, name)

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Plot one result of `compute` or `forward`, or a list of them. Returns the figure and the axes."""
        return self._plot(val, ax)
