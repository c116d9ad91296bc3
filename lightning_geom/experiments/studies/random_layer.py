"""One random ReLU layer: Figures 2 and 3, and Theorems 1 to 4 against the layer's width."""

import math
from functools import partial

import torch
from matplotlib.figure import Figure
from torch import Tensor

from lightning_geom import functional, metrics, theory
from lightning_geom.experiments.job import Job
from lightning_geom.experiments.studies.claims import Row, judge, log_slope
from lightning_geom.experiments.studies.options import check_counts, check_series
from lightning_geom.experiments.studies.output import label, panels, publish
from lightning_geom.experiments.studies.sets import ModelSet, gaussian_weight, model_sets

_ERRORS = {
    "hamming_error": ("Theorem 1", "largest error of the Hamming share"),
    "recovery_error": ("Theorem 2", "mean error of the recovered input"),
    "distance_error": ("Theorem 3, corrected", "largest error of a squared distance"),
    "printed_distance_error": ("Theorem 3, as printed", "largest error of a squared distance"),
    "cosine_error": ("Theorem 4", "largest error of a cosine"),
}


def _as_printed(angle: Tensor) -> Tensor:
    """Theorem 3 for unit vectors, with the paper's plus in place of the minus."""
    return theory.relu_squared_distance(1, 1, angle) + 2 * theory.psi(angle)


def _pairs(units: int) -> tuple[list[Row], Figure]:
    """Two unit vectors at each angle. The layer is rotation invariant, so a plane loses nothing."""
    degrees = torch.arange(0, 181, 15)
    t, line = degrees.double().deg2rad(), torch.linspace(0, math.pi, 200, dtype=torch.float64)
    outputs = (torch.stack([t.cos(), t.sin()], 1) @ gaussian_weight(units, 2).double().T).relu()
    angle, square = functional.pairwise_angles(outputs)[0], functional.pairwise_distances(outputs)[0].square()
    kept = square / (2 - 2 * t.cos())
    rows = []
    for k in (3, 6, 12):
        case = f"{degrees[k]} degrees"
        rows += [
            Row("angle_ratio", case, angle[k] / t[k], "~", theory.relu_angle(t[k]) / t[k]),
            Row("squared_distance", case, square[k], "~", theory.relu_squared_distance(1, 1, t[k])),
            Row("squared_distance", f"{case}, as printed", square[k], "~", _as_printed(t[k])),
        ]
    low, high = theory.relu_squared_distance_bounds(1)
    rows += [
        Row("squared_distance_ratio", "smallest", kept[1:].min(), "~", low),
        Row("squared_distance_ratio", "largest", kept[1:].max(), "<=", high),
    ]

    figure, (left, middle, right) = panels(1, 3)
    left.plot(line.cos(), theory.psi(line), label="psi")
    left.plot(line.cos(), (1 - line.cos()) / 2, "--", label="the paper's rule, (1 - cos t) / 2")
    left.plot(t.cos(), angle.cos() - t.cos(), "k.", label="measured cos t' - cos t")
    left.locator_params(nbins=5)
    label(left, "Figure 2", "cosine of the input angle t", "psi")
    middle.plot(line, theory.relu_angle(line), label="Theorem 4")
    middle.plot(
        line[:100], torch.minimum(0.95 * line, 0.21 + 2 * line / 3)[:100], "--", label="the paper's linear rules"
    )
    middle.plot(t, angle, "k.", label="measured")
    label(middle, "Figure 3", "input angle (rad)", "output angle (rad)")
    right.plot(line, theory.relu_squared_distance(1, 1, line), label="corrected: minus psi")
    right.plot(line, _as_printed(line), "--", label="as printed: plus psi")
    right.plot(t, square, "k.", label="measured")
    label(right, "Theorem 3, unit vectors", "input angle (rad)", "squared output distance")
    return rows, figure


def _recovery_error(data: ModelSet, weight: Tensor) -> Tensor:
    recovered = functional.recover_input((data.points @ weight.T).relu(), weight, data.project)
    error: Tensor = (recovered - data.points).norm(dim=1).mean()
    return error


def _errors(data: ModelSet, units: int) -> list[float]:
    """One draw of the layer, in the order of `_ERRORS`."""
    weight = gaussian_weight(units, data.points.shape[1])
    outputs, t = (data.points @ weight.T).relu(), functional.pairwise_angles(data.points)
    square = functional.pairwise_distances(outputs).square()
    errors = [
        functional.hamming_distortion(outputs, data.points),
        _recovery_error(data, weight),
        (square - theory.relu_squared_distance(1, 1, t)).abs().max(),
        (square - _as_printed(t)).abs().max(),
        (functional.pairwise_angles(outputs).cos() - theory.relu_angle(t).cos()).abs().max(),
    ]
    return [float(error) for error in errors]


def _cell_diameter(data: ModelSet, units: int) -> float:
    metric = metrics.HammingDistortion()
    metric.update(data.points @ gaussian_weight(units, data.points.shape[1]).T, data.points)
    return float(metric.compute()["cell_diameter"])


def _against_width(
    sets: dict[str, ModelSet], widths: list[int], cell_widths: list[int], draws: int
) -> tuple[list[Row], Figure]:
    deltas = torch.tensor([0.1, 0.01])
    distances = log_slope(theory.units_for_distances(1, deltas), deltas)
    slopes = [log_slope(theory.units_for_hamming(1, deltas), deltas)]
    slopes += [log_slope(widths, theory.recovery_error(1, torch.tensor(widths))), *[distances] * 3]
    rows, (figure, axes) = [], panels(2, 3)
    for name, data in sets.items():
        curves = torch.tensor([[_errors(data, units) for units in widths] for _ in range(draws)]).mean(0).T
        for ax, quantity, curve, slope in zip(axes, _ERRORS, curves, slopes, strict=False):
            relation = "~" if quantity == "recovery_error" else "<="
            rows.append(Row(f"{quantity}_slope", name, log_slope(widths, curve), relation, slope))  # type: ignore[arg-type]
            rows.append(Row(quantity, f"{name}, m={widths[-1]}", curve[-1]))
            (drawn,) = ax.loglog(widths, curve, "o-", label=name)
            rate = curve[0] * (torch.tensor(widths) / widths[0]) ** slope
            ax.loglog(widths, rate, ":", color=drawn.get_color(), label=f"the theorem's slope, {slope:.2f}")
        cells = torch.tensor([[_cell_diameter(data, units) for units in cell_widths] for _ in range(draws)]).mean(0)
        rows.append(Row("cell_diameter", f"{name}, m={cell_widths[0]}", cells[0]))
        rows.append(Row("cell_diameter", f"{name}, m={cell_widths[-1]}", cells[-1], "<", cells[0]))
        axes[-1].semilogx(cell_widths, cells, "o-", label=name, base=2)
    for ax, (title, y) in zip(
        axes, [*_ERRORS.values(), ("Theorem 1, cells", "largest angle in a cell (rad)")], strict=True
    ):
        label(ax, title, "layer width m", y)
    return rows, figure


def _against_dimension(families: list[dict[str, ModelSet]], units: int, draws: int) -> tuple[list[Row], Figure]:
    rows, (figure, (ax,)) = [], panels(1, 1)
    for name in families[0]:
        sets = [family[name] for family in families]
        weights = [gaussian_weight(units, sets[0].points.shape[1]) for _ in range(draws)]
        errors = torch.tensor([[_recovery_error(data, weight) for data in sets] for weight in weights]).mean(0)
        bounds = theory.recovery_error(torch.stack([data.width for data in sets]), units)
        rows.append(Row("recovery_error_slope", f"{name}, against w", log_slope(bounds, errors), "~", 1))
        rows += [Row("recovery_constant", f"{name}, smallest", (errors / bounds).min())]
        rows += [Row("recovery_constant", f"{name}, largest", (errors / bounds).max())]
        ax.plot(bounds, errors, "o-", label=name)
    ax.locator_params(nbins=5)
    ax.axline((0, 0), slope=1, color="grey", linestyle=":", label="constant 1")
    label(ax, f"Theorem 2 as the dimension grows, m = {units}", "w / sqrt(m)", "mean error of the recovered input")
    return rows, figure


def run(
    job: Job,
    samples: int,
    features: int,
    dimension: int,
    parts: int,
    widths: list[int],
    cell_widths: list[int],
    dimensions: list[int],
    draws: int,
    pair_units: int,
) -> None:
    check_series(widths=widths, cell_widths=cell_widths, dimensions=dimensions)
    check_counts(draws=draws, pair_units=pair_units)
    sets, *families = (model_sets(samples, features, k, parts, job.config.seed) for k in (dimension, *dimensions))
    found = {
        "one_pair": _pairs(pair_units),
        "against_width": _against_width(sets, widths, cell_widths, draws),
        "against_dimension": _against_dimension(families, widths[-1], draws),
    }
    rows = [row for own, _ in found.values() for row in own]
    claim = partial(judge, rows)
    distance = "A layer turns an angle into this squared distance"
    against_width = found["against_width"][0]  # The same quantity also has rows against the set's dimension.
    claims = [
        claim("The error of angles from signs falls with the width, at this slope", "Theorem 1", "hamming_error_slope"),
        judge(against_width, "So does that of the recovered input", "Theorem 2", "recovery_error_slope", slack=0.25),
        claim(distance, "Theorem 3 as printed", "squared_distance", "*printed", slack=0.02),
        claim(distance, "Theorem 3 corrected", "squared_distance", "*degrees", slack=0.02),
        claim("A layer shrinks an angle by this ratio", "Theorem 4, Figure 3", "angle_ratio", slack=0.02),
    ]
    publish(job, rows, {name: part[1] for name, part in found.items()}, claims)
