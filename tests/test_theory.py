"""Each closed form against a seeded simulation that uses nothing from the package."""

import math

import pytest
import torch
from scipy import integrate

from lightning_geom import theory

ERRORS = 4  # standard errors
ANGLES = [0.05, math.pi / 4, math.pi / 2, 2.5, math.pi]


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def normal(*shape):
    return torch.randn(*shape).double()


def z_score(draws, expected):
    return float((draws.mean() - expected) / (draws.std() / math.sqrt(len(draws)) + 1e-12))


def units(angle, norm_x=1.0, norm_y=1.0, count=200_000):
    """`sqrt(m) Mx` and `sqrt(m) My`, so that a mean over units is the layer's sum."""
    g = normal(2, count)
    return norm_x * g[0], norm_y * (math.cos(angle) * g[0] + math.sin(angle) * g[1])


def widths(points, count=2000):
    projections = normal(count, points.shape[1]) @ points.T
    return projections.amax(1) - projections.amin(1)


def sphere(count, dimension):
    return torch.nn.functional.normalize(normal(count, dimension))


@pytest.mark.parametrize("angle", ANGLES)
def test_psi_is_the_overlap_of_opposite_signs(angle):
    x, y = units(angle, count=1_000_000)
    assert abs(z_score(2 * x.relu() * (-y).relu(), theory.psi(angle))) < ERRORS


@pytest.mark.parametrize("angle", [1e-8, 1e-3, 0.0199, 0.0201, 1.0])
def test_psi_keeps_its_digits_at_small_angles(angle):
    exact = integrate.quad(lambda t: t * math.sin(t) / math.pi, 0, angle)[0]
    assert float(theory.psi(angle)) == pytest.approx(exact, rel=1e-10, abs=0)


@pytest.mark.parametrize("angle", ANGLES)
@pytest.mark.parametrize("norms", [(1.0, 1.0), (0.3, 0.9)])
def test_squared_distance(angle, norms):
    x, y = units(angle, *norms)
    assert abs(z_score((x.relu() - y.relu()).square(), theory.relu_squared_distance(*norms, angle))) < ERRORS


@pytest.mark.parametrize("angle", ANGLES[1:])
def test_theorem_3_and_corollary_5_fail_as_printed(angle):
    x, y = units(angle)
    squares, half = (x.relu() - y.relu()).square(), 1 - math.cos(angle)
    assert z_score(squares, half + theory.psi(angle)) < -10 * ERRORS
    assert z_score(squares, half) < -10 * ERRORS


def test_distance_bounds_hold_and_are_reached():
    scores = {}
    for angle in [1e-4, *ANGLES]:
        x, y = units(angle)
        bounds = theory.relu_squared_distance_bounds(2 * math.sin(angle / 2))
        scores[angle] = [z_score((x.relu() - y.relu()).square(), bound) for bound in bounds]
    assert all(low > -ERRORS and high < ERRORS for low, high in scores.values())
    assert abs(scores[math.pi][0]) < ERRORS
    assert abs(scores[1e-4][1]) < ERRORS


@pytest.mark.parametrize(("angle", "depth"), [(0.3, 1), (math.pi / 2, 1), (math.pi, 1), (math.pi / 4, 8), (3.0, 16)])
def test_angle_map(angle, depth):
    """A Gaussian layer sees only the plane of two vectors, so very wide layers are cheap to simulate."""
    angles = torch.full((32, 1), angle, dtype=torch.float64)
    for _ in range(depth):
        g = normal(2, 32, 10_000)
        x, y = g[0].relu(), (angles.cos() * g[0] + angles.sin() * g[1]).relu()
        angles = torch.cosine_similarity(x, y).acos()[:, None]
    assert abs(z_score(angles, theory.relu_angle(angle, depth))) < ERRORS


def test_angle_map_keeps_order_dtype_and_tiny_angles():
    angles = torch.linspace(0, math.pi, 50)
    assert torch.equal(theory.relu_angle(angles, 0), angles)
    assert (theory.relu_angle(angles.double(), 16).diff() > 0).all()
    assert theory.relu_angle(angles).dtype == torch.float32
    assert float(theory.relu_angle(1e-10, 16)) == pytest.approx(1e-10, rel=1e-6, abs=0)


@pytest.mark.parametrize("angle", ANGLES)
def test_hamming_share(angle):
    x, y = units(angle)
    assert abs(z_score(((x > 0) != (y > 0)).double(), theory.hamming_share(angle))) < ERRORS


def test_stated_widths_are_enough():
    """The constants are open. At 1 the widths suffice here, and a thousandth of them does not."""
    points, delta = sphere(100, 3), 0.3
    width, angles = widths(points).mean(), (points @ points.T).clamp(-1, 1).acos()

    def hamming(count):
        signs = (points @ normal(3, count) > 0).double()
        return (torch.cdist(signs, signs).square() / count - theory.hamming_share(angles)).abs().max()

    def distance(count):
        outputs = (points @ normal(3, count)).relu() / math.sqrt(count)
        return (torch.cdist(outputs, outputs).square() - theory.relu_squared_distance(1, 1, angles)).abs().max()

    for error, needed in ((hamming, theory.units_for_hamming), (distance, theory.units_for_distances)):
        count = int(needed(width, delta))
        assert error(count) < delta < error(count // 1000)


def test_stated_powers_and_constants():
    assert float(theory.units_for_hamming(3, 0.5, constant=2)) == 2 * 9 * 64
    assert float(theory.units_for_distances(3, 0.5, constant=2)) == 2 * 81 * 16
    assert float(theory.log_training_set_size(3, 0.5, constant=2)) == 2 * 9 * 4


@pytest.mark.parametrize(("dimension", "count"), [(4, 50), (4, 800), (32, 200)])
def test_recovery_error(dimension, count):
    """On a k-dimensional subspace the mean squared error of `2 M^T relu(Mx)` is exactly (2k + 3) / m."""
    g = normal(500, count, dimension)
    errors = 2 * (g * g[..., :1].relu()).mean(1) - torch.eye(dimension)[0]
    assert (
        abs(z_score(errors.square().sum(1), theory.recovery_error(math.sqrt(2 * dimension + 3), count) ** 2)) < ERRORS
    )


@pytest.mark.parametrize(("dimension", "count"), [(5, 100), (100, 25)])
def test_covering_growth_bounds_the_stretch(dimension, count):
    """The normalised differences of a ball are the sphere, of width 2 E|g|. Half of that width is sharp."""
    stretches = torch.linalg.matrix_norm(normal(100, count, dimension), 2) / math.sqrt(count)
    width = 2 * normal(5000, dimension).norm(dim=1).mean()
    assert stretches.max() < theory.covering_growth(width, count)
    assert z_score(stretches, theory.covering_growth(width / 4, count)) > ERRORS


def test_theorem_6_fails_as_printed():
    """One ball covers a small cap, yet two points of its image fit in no ball of the promised radius."""
    radius, weight = 1e-3, normal(100, 10_000) / 10
    direction = torch.linalg.svd(weight[:, 1:], full_matrices=False).Vh[0]
    ends = [torch.cat([torch.tensor([math.cos(t)]), math.sin(t) * direction]) for t in (-radius, radius)]
    needed = ((weight @ ends[0]).relu() - (weight @ ends[1]).relu()).norm() / 2
    differences = 2 * normal(50, 10_000).norm(dim=1).mean()
    assert needed > 5 * radius * theory.covering_growth(radius * differences, 100)
    assert needed < radius * theory.covering_growth(differences, 100)


def test_dudley_for_two_points():
    """Two balls up to radius d and one beyond, so the integral is d sqrt(ln 2), against a width of d sqrt(2 / pi)."""
    radii = torch.linspace(0, 4, 4001)[torch.randperm(4001)]
    bound = theory.dudley_width(radii, (radii < 3) * math.log(2), constant=math.sqrt(2 / math.pi / math.log(2)))
    assert abs(z_score(widths(torch.tensor([[0.0], [3.0]]).double(), 100_000), bound)) < ERRORS


@pytest.mark.parametrize("count", [4, 32, 256])
def test_sudakov_for_orthonormal_points(count):
    """They need a ball each below radius sqrt 2, and the bound follows ln N to within a factor of 4."""
    bound = theory.sudakov_log_covering(widths(torch.eye(count).double()).mean(), 1.41)
    assert math.log(count) < bound < 4 * math.log(count)


@pytest.mark.parametrize(("k", "parts"), [(2, 16), (2, 256), (16, 64), (16, 256)])
def test_data_model_widths(k, parts):
    """With orthogonal parts the supremum over the whole set is exact. One constant must serve every size."""
    mixture = 2 * normal(300, parts, k).norm(dim=2).amax(1)
    sparse = 2 * normal(300, parts).abs().topk(k).values.norm(dim=1)
    for draws, formula in ((mixture, theory.gmm_width), (sparse, theory.sparse_width)):
        assert z_score(draws, formula(k, parts, constant=2)) > ERRORS
        assert z_score(draws, formula(k, parts, constant=3)) < -ERRORS


def test_sample_width_limit_is_approached_from_below():
    draws, limit = widths(3 * sphere(1000, 512), 500), theory.sample_width_limit(3, 1000)
    assert z_score(draws, limit) < -ERRORS
    assert z_score(draws, 0.8 * limit) > ERRORS


def test_bad_arguments():
    with pytest.raises(ValueError, match="`depth` must be an integer"):
        theory.relu_angle(1.0, -1)
    with pytest.raises(ValueError, match="vectors of one length"):
        theory.dudley_width(torch.ones(3), torch.ones(4))
