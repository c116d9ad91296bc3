"""Leave-one-out scores of a ridge regression, in closed form."""

import math

import torch
from torch import Tensor

from lightning_geom.functional._cloud import DENSE_ROWS, PointCloud
from lightning_geom.functional._predictions import r2
from lightning_geom.functional._statistics import Results

# As multiples of the rows' mean squared distance to their centroid, so that their scale plays no part.
PENALTIES = (1e-3, 1e-2, 1e-1, 1.0, 10.0, 100.0)
_FEWEST_ROWS = 3


def _principal_components(cloud: PointCloud) -> tuple[Tensor, Tensor]:
    """Return the centred rows on their principal axes, and the sum of squares along each, in float64."""
    if cloud.rows.shape[1] < len(cloud):
        rows = cloud.centred.double()
        squares, axes = torch.linalg.eigh(rows.T @ rows)
        return rows @ axes, squares.clamp(min=0)
    squares, vectors = torch.linalg.eigh(cloud.gram)
    return vectors * squares.clamp(min=0).sqrt(), squares.clamp(min=0)


def held_out_residuals(components: Tensor, inverses: Tensor, projected: Tensor, centred: Tensor, count: int) -> Tensor:
    """Return, for each penalty, the errors on some of `count` rows of a ridge regression on all others.

    Args:
        components: Those rows on the principal axes of all.
        inverses: For each penalty and axis, 1 over the penalty plus the sum of squares along the axis.
        projected: The product of all rows' components with all `centred` targets.
    """
    leverages = 1 / count + inverses @ components.square().T
    return (centred - components @ (inverses[:, :, None] * projected)) / (1 - leverages[:, :, None])


def held_out_predictions(cloud: PointCloud, targets: Tensor) -> Tensor:
    """Return what a ridge regression on all other rows predicts for each row's N x K targets.

    It has an intercept, and the one of `PENALTIES` with the least squared error.
    """
    components, squares = _principal_components(cloud)
    centred = targets - targets.mean(0)
    inverses = 1 / (squares + squares.new_tensor(PENALTIES)[:, None] * cloud.radius.square())
    residuals = held_out_residuals(components, inverses, components.T @ centred, centred, len(cloud))
    return targets - residuals.index_select(0, residuals.square().sum((1, 2)).argmin(0, keepdim=True))[0]


def _fitted_rows(cloud: PointCloud, usable: Tensor) -> tuple[PointCloud, Tensor] | None:
    """Return the rows to fit with their numbers, or None if no fit is possible. Many wide rows are thinned."""
    numbers = usable.nonzero()[:, 0]
    if cloud.rows.shape[1] > DENSE_ROWS or len(numbers) <= cloud.rows.shape[1]:
        numbers = numbers[:: math.ceil(len(numbers) / DENSE_ROWS) or 1]
    if len(numbers) < len(cloud):
        cloud = PointCloud(cloud.rows[numbers])
    return (cloud, numbers) if len(numbers) >= _FEWEST_ROWS and 0 < float(cloud.radius) < math.inf else None


def linear_accuracy_results(cloud: PointCloud, codes: Tensor) -> Results:
    """A sample that is alone in its class cannot be predicted, and is left out."""
    _, classes, sizes = codes.unique(return_inverse=True, return_counts=True)
    if (fitted := _fitted_rows(cloud, sizes[classes] > 1)) is None:
        return Results({"linear_accuracy": cloud.radius * math.nan})
    rows, numbers = fitted
    classes = classes[numbers]
    one_hot = (classes[:, None] == classes.unique()).double()
    hits = one_hot.gather(1, held_out_predictions(rows, one_hot).argmax(1, keepdim=True))
    return Results({"linear_accuracy": hits.mean()}, skipped={"linear_accuracy": len(cloud) - len(numbers)})


def linear_r2_results(cloud: PointCloud, targets: Tensor) -> Results:
    """Rows with a NaN target are left out."""
    if (fitted := _fitted_rows(cloud, targets.isfinite().all(1))) is None:
        return Results({"linear_r2": cloud.radius * math.nan})
    rows, numbers = fitted
    targets = targets[numbers]
    score = r2(held_out_predictions(rows, targets), targets)
    return Results({"linear_r2": score}, skipped={"linear_r2": len(cloud) - len(numbers)})
