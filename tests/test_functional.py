import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pytorch_metric_learning.distances import LpDistance
from pytorch_metric_learning.miners import BatchHardMiner
from scipy.spatial import ConvexHull
from sklearn.model_selection import LeaveOneOut, cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_geom import functional as F
from lightning_geom import metrics
from tests import reference

seeded = settings(derandomize=True, max_examples=15, deadline=None, database=None)


def clusters(n, d, spread=1e-4):
    return torch.randn(4, d)[torch.arange(n) % 4] + spread * torch.randn(n, d)


HARD = {
    "ordinary": torch.randn,
    "offset": lambda n, d: torch.randn(n, d) + 1000,
    "tiny angles": lambda n, d: torch.randn(d) + 1e-5 * torch.randn(n, d),
    "tight clusters": clusters,
    "duplicates": lambda n, d: torch.randn(n // 2, d).repeat(2, 1),
    "multiples": lambda n, d: torch.cat([x := torch.randn(n // 4, d), 3 * x, -x, 1e-4 * x]),
    "norms over decades": lambda n, d: torch.randn(n, d) * torch.logspace(-6, 6, n)[:, None],
    "huge": lambda n, d: torch.randn(n, d) * 1e25,
    "minute": lambda n, d: torch.randn(n, d) * 1e-25,
    "half": lambda n, d: (100 * torch.randn(n, d)).half(),
    "bfloat16": lambda n, d: torch.randn(n, d).bfloat16(),
    "integers": lambda n, d: torch.randint(1, 256, (n, d), dtype=torch.uint8),
}


@pytest.mark.parametrize("width", [3, 200])
@pytest.mark.parametrize("kind", HARD)
def test_pairwise_matches_scipy(kind, width):
    x = HARD[kind](80, width)
    np.testing.assert_allclose(F.pairwise_distances(x), reference.distances(reference.rows(x)), rtol=1e-5)
    np.testing.assert_allclose(F.pairwise_angles(x), reference.angles(reference.rows(x)), rtol=1e-5, atol=1e-12)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("count", [60, 2100])
def test_the_rounding_of_parallel_rows_is_no_angle(dtype, count):
    parallel = torch.rand(count, 1, dtype=dtype) * torch.randn(48, dtype=dtype)
    spread, labels = torch.randn(count, 8, dtype=dtype), torch.arange(count) % 2
    found = F.angle_distortion(spread, parallel, labels) | F.boundary_distances(spread, labels, parallel)
    undefined = [name for name in found if "angle_ratio" in name or name == "angle_order"]
    assert len(undefined) == 6 and all(found[name].isnan() for name in undefined)
    assert F.angle_distortion(parallel, spread)["angle_ratio"] == 0
    narrow = torch.randn(48, dtype=dtype) + 1e-5 * torch.randn(count, 48, dtype=dtype)
    assert F.angle_distortion(narrow, narrow)["angle_ratio"] == 1


def test_reduced_precision_settings_do_not_reach_the_geometry():
    x = torch.randn(100, 300)
    exact = F.pairwise_distances(x), F.gaussian_mean_width(x)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu", torch.bfloat16):
            assert torch.equal(F.pairwise_distances(x), exact[0])
            assert torch.equal(F.gaussian_mean_width(x), exact[1])
            assert torch.is_autocast_enabled("cpu")
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_undefined_cases_are_nan():
    x = torch.tensor([[0.0, 0.0], [1.0, 0.0], [0.0, 1.0], [2.0, 2.0]])
    assert F.pairwise_angles(x)[0].isnan().all() and F.pairwise_angles(x)[1:, 1:].isfinite().all()
    points = F.boundary_points(x, ["a", "a", "b", "b"], "angle")
    assert points.farthest_intra_index.tolist() == [-1, -1, 3, 2]
    assert points.closest_inter_index.tolist() == [-1, 3, 1, 1]
    assert F.boundary_points(x, [7] * 4).closest_inter.isnan().all()
    assert F.pairwise_distances(x / x).isnan().all()
    assert F.pairwise_distances(x[:0]).shape == (0, 0)
    constant = torch.full((10, 50), 0.1)
    assert F.participation_ratio(constant).isnan() and F.linear_cka(constant, torch.randn(10, 3)).isnan()
    assert F.gaussian_mean_width(constant) == 0
    assert F.knn_accuracy(constant, [0] * 5 + [1] * 5) == pytest.approx(4 / 9)


def test_boundary_points_match_the_batch_hard_miner():
    x, labels = torch.randn(300, 40), torch.randint(7, (300,))
    _, positives, negatives = BatchHardMiner(distance=LpDistance(normalize_embeddings=False))(x.double(), labels)
    points = F.boundary_points(x, labels)
    assert torch.equal(points.farthest_intra_index, positives)
    assert torch.equal(points.closest_inter_index, negatives)
    one_hot = F.boundary_points(x, torch.nn.functional.one_hot(labels).float())
    assert torch.equal(one_hot.closest_inter_index, negatives)


@pytest.mark.parametrize("metric", ["euclidean", "angle"])
@pytest.mark.parametrize(
    ("kind", "classes"), [("ordinary", 2), ("offset", 700), ("tight clusters", 5), ("multiples", 3)]
)
def test_tiled_boundary_points_are_exact(kind, classes, metric):
    x, labels = HARD[kind](2200, 34), torch.randint(classes, (2200,)) - 1
    matrix = (reference.distances if metric == "euclidean" else reference.angles)(reference.rows(x))
    far, _, near, _ = reference.boundary(matrix, labels.numpy())
    points = F.boundary_points(x, labels, metric)
    for values, index, expected in ((*points[:2], far), (*points[2:], near)):
        has = np.isfinite(expected)
        assert ((index >= 0).numpy() == has).all()
        np.testing.assert_allclose(values[has], expected[has], rtol=1e-5, atol=1e-12)
        np.testing.assert_allclose(matrix[np.arange(2200), index][has], expected[has], rtol=1e-5, atol=1e-12)


def test_large_sets_never_hold_all_pairs():
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                self.elements = max(self.elements, result.numel())
            return result

    x, labels = torch.randn(5000, 8), torch.randint(5, (5000,))
    with Largest() as largest:
        for metric in (metrics.BoundaryDistances(), metrics.EuclideanDistortion(), metrics.KNNAccuracy()):
            metric.update(x, x + 1, labels)
            assert all(value.isfinite() for value in metric.compute().values())
    assert 0 < largest.elements < 5000**2 / 5


def hull_case():
    x = torch.randn(50, 2)
    return x, ConvexHull(x.numpy()).area / math.sqrt(2 * math.pi)


@pytest.mark.parametrize(
    "case",
    [
        lambda: (torch.tensor([[1e4, 0.0], [1e4 + 3, 4.0]]), 5 * math.sqrt(2 / math.pi)),
        lambda: (torch.eye(3000)[[5, 2900]], math.sqrt(2) * math.sqrt(2 / math.pi)),
        lambda: (torch.cartesian_prod(*[torch.tensor([-1.0, 1.0])] * 6), 12 * math.sqrt(2 / math.pi)),
        hull_case,
    ],
)
def test_mean_width_matches_closed_forms(case):
    x, expected = case()
    found = metrics.GaussianMeanWidth(num_directions=4000)(x)
    assert abs(found["mean_width"] - expected) < 4 * found["mean_width_stderr"] < 0.05 * expected
    assert F.gaussian_mean_width(x, 4000) == pytest.approx(float(found["mean_width"]), rel=1e-6)


def test_mean_width_standard_error_is_the_spread_over_seeds():
    x = torch.randn(30, 5)
    results = [metrics.GaussianMeanWidth(seed=seed)(x) for seed in range(100)]
    spread = torch.stack([result["mean_width"] for result in results]).std()
    assert spread == pytest.approx(float(results[0]["mean_width_stderr"]), rel=0.3)
    radius = x.var(0, correction=0).sum().sqrt()
    assert results[0]["mean_width_normalized"] == pytest.approx(float(results[0]["mean_width"] / radius), rel=1e-5)


@pytest.mark.parametrize("count", [120, 2100])
@pytest.mark.parametrize("rank", [1, 3, 60])
def test_spectral_quantities_on_collapsed_features(rank, count):
    x, y = torch.randn(count, rank) @ torch.randn(rank, 60), torch.randn(count, 60)
    assert F.participation_ratio(x) == pytest.approx(reference.participation_ratio(reference.rows(x)), rel=1e-5)
    assert F.rankme(x) == pytest.approx(reference.rankme(reference.rows(x)), rel=1e-5)
    assert F.rankme(x) < rank + 1e-3
    assert F.linear_cka(x, x + y) == pytest.approx(reference.cka(reference.rows(x), reference.rows(x + y)), abs=1e-5)


def test_neighbour_quantities():
    labels = torch.randint(3, (90,))
    x = torch.randn(90, 40) + 0.4 * labels[:, None]
    expected = cross_val_score(KNeighborsClassifier(1), x.numpy(), labels.numpy(), cv=LeaveOneOut()).mean()
    assert F.knn_accuracy(x, labels) == pytest.approx(expected)


@pytest.mark.parametrize(("count", "classes"), [(88, 3), (88, 20), (4400, 7)])
@pytest.mark.parametrize("kind", ["offset", "tight clusters", "duplicates"])
def test_boundary_scores(kind, count, classes):
    x, labels = HARD[kind](count, 34), (torch.arange(count) % classes)[torch.randperm(count)]
    scores = reference.boundary_scores(reference.rows(x), labels.numpy())
    np.testing.assert_allclose(F.boundary_scores(x, labels), scores, rtol=1e-5)


def test_tessellation_cover_and_recovery():
    x, weight = torch.randn(60, 3), torch.randn(20_000, 3) / math.sqrt(20_000)
    outputs = (x @ weight.T).relu()
    expected = reference.quantities(outputs[:, :6] + 1e-9, x, np.arange(60) % 2)
    assert F.covering_number(x) == reference.covering_number(reference.rows(x), 0.5)
    assert F.hamming_distortion(outputs[:, :6] + 1e-9, x) == pytest.approx(expected["hamming_distortion"], rel=1e-5)
    assert F.hamming_distortion(outputs, x) < 0.02
    assert len(F.tessellation_cells(outputs[:, :2]).unique()) == 4
    assert (F.recover_input(outputs, weight) - x).norm() / x.norm() < 0.05


@seeded
@given(st.integers(0, 2**31), st.integers(4, 40), st.integers(2, 50), st.floats(1e-3, 1e3))
def test_rotation_scaling_and_row_order(seed, count, width, gain):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, width, generator=generator, dtype=torch.float64)
    rotation = torch.linalg.qr(torch.randn(width, width, generator=generator, dtype=torch.float64)).Q
    order, moved = torch.randperm(count, generator=generator), gain * x @ rotation
    torch.testing.assert_close(F.pairwise_distances(moved[order]), gain * F.pairwise_distances(x)[order][:, order])
    torch.testing.assert_close(F.pairwise_angles(moved[order]), F.pairwise_angles(x)[order][:, order])
    torch.testing.assert_close(F.gaussian_mean_width(gain * x[order] + 5), gain * F.gaussian_mean_width(x))
    found = metrics.EuclideanDistortion()(moved, x) | metrics.AngleDistortion()(moved, x)
    assert found["scale"] == pytest.approx(gain) and found["angle_ratio"] == pytest.approx(1)
    assert found["euclidean_distortion"] < 1e-6 and found["angle_distortion"] < 1e-6


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: F.boundary_points(torch.randn(5, 3), torch.zeros(4).long()), r"\(4,\).*\(5, 3\)"),
        (lambda: F.boundary_points(torch.randn(5, 3), torch.rand(5)), "integers, one-hot rows or strings"),
        (lambda: F.boundary_points(torch.randn(5, 3), [0] * 5, "cosine"), "'euclidean' or 'angle'"),
        (lambda: F.pairwise_distances(torch.randn(5)), "samples, features"),
        (lambda: F.linear_cka(torch.randn(5, 3), torch.randn(6, 2)), r"\(6, 2\).*\(5, 3\)"),
        (lambda: F.gaussian_mean_width(torch.randn(5, 3), 0), "num_directions"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
