"""Metrics of how large a set is. They need only `features`."""

from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torchmetrics.utilities import dim_zero_cat

from lightning_geom.functional._arithmetic import full_precision
from lightning_geom.functional._cloud import PointCloud
from lightning_geom.functional._covering import check_radius
from lightning_geom.functional._labels import Labels
from lightning_geom.functional._units import Units, sample_units, unit_quantities, usual_unit_axis
from lightning_geom.functional._width import Extent, check_directions, extent, width_quantities
from lightning_geom.metrics._base import GeometryMetric
from lightning_geom.metrics._registry import REGISTRY, LayerView


class GaussianMeanWidth(GeometryMetric):
    """`mean_width`, `mean_width_stderr` and `mean_width_normalized`.

    It streams: the state is the running extremes per direction and the centroid. With `indices` it keeps
    the rows instead, since a row that two ranks saw cannot be taken out of a running centroid.
    """

    full_state_update = True  # So that `forward` merges into one extent too.
    _registered = REGISTRY["mean_width"]
    extents: list[Tensor]

    def __init__(self, num_directions: int = 256, seed: int = 0, **kwargs: Any) -> None:
        check_directions(num_directions)
        super().__init__(seed=seed, **kwargs)
        self.num_directions = num_directions
        self.add_state("extents", default=[], dist_reduce_fx="cat")

    def _options(self) -> dict[str, Any]:
        return {"num_directions": self.num_directions, "seed": self.seed}

    def _merged(self, rows: Tensor | None) -> Extent:
        parts, k = [], self.num_directions
        if len(self.extents):
            stored = dim_zero_cat(self.extents)
            stored = stored if rows is None else stored.to(rows.device)  # `compute_on_cpu` moves it.
            parts = [Extent(*row.split([1, 1, k, k, len(row) - 2 * k - 2])) for row in stored]
        if rows is not None:
            if parts and len(parts[0].centroid) != rows.shape[1]:
                raise ValueError(
                    f"`features` has shape {tuple(rows.shape)} once flattened, and earlier rows had "
                    f"{len(parts[0].centroid)} columns. Pool to one width, or call `reset()` first."
                )
            with full_precision():
                parts.append(extent(PointCloud(rows), k, self.seed))
        return reduce(Extent.merge, parts)

    def _store(self, batch: dict[str, Tensor]) -> None:
        if "indices" in batch:
            super()._store({name: batch[name] for name in ("features", "indices")})
        else:
            self.extents[:] = [torch.cat([part.flatten() for part in self._merged(batch["features"])])[None]]

    def compute(self) -> dict[str, Tensor]:
        rows = self._rows().get("features")
        if rows is None and not len(self.extents):
            return self._undefined()
        whole = self._merged(rows)
        found = width_quantities(whole.high - whole.low, (whole.spread / whole.rows).sqrt())
        return {name: value.reshape(()).to(self.dtype) for name, value in found.items()}


class ParticipationRatio(GeometryMetric):
    """`participation_ratio`, as `functional.participation_ratio` defines it."""

    _registered = REGISTRY["participation_ratio"]


class RankMe(GeometryMetric):
    """`rankme`, as `functional.rankme` defines it."""

    _registered = REGISTRY["rankme"]


class CoveringNumber(GeometryMetric):
    """`covering_number`: the size of a greedy cover, at `radius` times the RMS distance to the centroid."""

    _registered = REGISTRY["covering_number"]

    def __init__(self, radius: float = 0.5, **kwargs: Any) -> None:
        check_radius(radius)
        super().__init__(**kwargs)
        self.radius = radius

    def _options(self) -> dict[str, Any]:
        return {"radius": self.radius}


class MeanCosine(GeometryMetric):
    """`mean_cosine`, as `functional.mean_cosine` defines it."""

    _registered = REGISTRY["mean_cosine"]


class UnitStatistics(GeometryMetric):
    """The quantities of `functional.unit_statistics`. Of each sample it keeps only sums, and each unit's extremes."""

    _registered = REGISTRY["rms"]

    def __init__(self, unit_axis: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.unit_axis = unit_axis

    def _checked(
        self, features: Tensor, reference: Tensor | None, labels: Labels | None, indices: Tensor | None
    ) -> dict[str, Tensor]:
        batch = super()._checked(features, None, None, indices)
        units = sample_units(batch["features"].view(features.shape), usual_unit_axis(features, self.unit_axis))
        return batch | {"features": units.packed()}

    def _fill(self, layer: LayerView) -> bool:
        if layer._units is None or type(self).update is not GeometryMetric.update:
            return False
        self._store({"features": Units(*(part[None] for part in layer._units)).packed()})
        self._update_count += 1
        return True

    def compute(self) -> dict[str, Tensor]:
        rows = self._rows().get("features")
        if rows is None:
            return self._undefined()
        return {name: value.to(self.dtype) for name, value in unit_quantities(Units.unpacked(rows).total()).items()}
