"""Gradient descent follows gradient flow, and the flow converges exponentially on a strongly convex risk."""

from collections.abc import Callable
from functools import partial

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from lightning_geom import measure
from lightning_geom.experiments.errors import UsageError
from lightning_geom.experiments.job import Job
from lightning_geom.experiments.studies.claims import Row, judge, log_slope
from lightning_geom.experiments.studies.options import check_counts, check_positive
from lightning_geom.experiments.studies.output import label, panels, publish
from lightning_geom.experiments.studies.sets import gaussian_weight

Gradient = Callable[[Tensor], Tensor]
_QUANTITY = "angle_distortion"


def _descent(gradient: Gradient, weights: Tensor, step: float) -> Tensor:
    return weights - step * gradient(weights)


def _flow(gradient: Gradient, weights: Tensor, step: float) -> Tensor:
    """A Runge-Kutta step. Its error is of fourth order, and so negligible beside that of descent."""
    a = gradient(weights)
    b = gradient(weights - step / 2 * a)
    c = gradient(weights - step / 2 * b)
    return weights - step / 6 * (a + 2 * b + 2 * c + gradient(weights - step * c))


def _path(
    move: Callable[[Gradient, Tensor, float], Tensor], gradient: Gradient, start: Tensor, times: Tensor, steps: int
) -> Tensor:
    """The weights at each of the evenly spaced `times`, with `steps` moves from one to the next."""
    path, weights = [start], start
    for _ in times[1:]:
        for _ in range(steps):
            weights = move(gradient, weights, float(times[1]) / steps)
        path.append(weights)
    return torch.stack(path)


def _against_step(
    model: nn.Module, batch: tuple[Tensor, Tensor], times: Tensor, halvings: int
) -> tuple[list[Row], Figure]:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def gradient(weights: Tensor) -> Tensor:
        vector_to_parameters(weights, parameters)
        loss = nn.functional.cross_entropy(model(batch[0]), batch[1])
        return parameters_to_vector(torch.autograd.grad(loss, parameters))

    def geometry(weights: Tensor) -> float:
        vector_to_parameters(weights, parameters)
        snapshot = measure(model, batch, metrics=[_QUANTITY])
        return snapshot.scalars[snapshot.features_layer][_QUANTITY]

    start, counts = parameters_to_vector(parameters).detach(), [2**k for k in range(halvings + 1)]
    steps = [float(times[1]) / count for count in counts]
    paths = torch.stack(
        [
            *(_path(_descent, gradient, start, times, n) for n in counts),
            _path(_flow, gradient, start, times, counts[-1]),
        ]
    )
    if not paths.isfinite().all():
        raise UsageError("Gradient descent diverged. Lower study.step.")
    curves = torch.tensor([[geometry(weights) for weights in path] for path in paths], dtype=torch.float64)
    gaps = {
        "weights": (paths[:-1] - paths[-1]).norm(dim=2).amax(1),
        _QUANTITY: (curves[:-1] - curves[-1]).abs().amax(1),
    }

    rows, (figure, (left, right)) = [], panels(1, 2)
    for name, gap in gaps.items():
        rows += [Row("gap", f"{name}, step {steps[k]:g}", gap[k], "~", gap[k - 1] / 2) for k in range(1, len(steps))]
        rows.append(Row("gap_slope", name, log_slope(steps, gap), "~", 1))
        left.loglog(steps, gap, "o-", label=name)
        left.loglog(steps, gap[-1] * torch.tensor(steps) / steps[-1], "k:", label="slope 1" * (name != "weights"))
    left.set_xticks(steps, [f"{step:g}" for step in steps])
    left.set_xticks([], minor=True)
    label(left, "Descent against the flow", "step", "largest gap over time")
    for step, curve in zip(steps, curves, strict=False):
        right.plot(times, curve, label=f"step {step:g}")
    right.plot(times, curves[-1], "k:", label="flow")
    label(right, "Geometry of the features", "time (steps times their size)", f"{_QUANTITY} (rad)")
    return rows, figure


def _ridge(batch: tuple[Tensor, Tensor], units: int, ridge: float) -> tuple[list[Row], Figure]:
    """A least-squares head on frozen random features, whose penalty makes the risk `ridge`-strongly convex."""
    inputs, targets = nn.functional.normalize(batch[0].flatten(1)), nn.functional.one_hot(batch[1]).double()
    features = (inputs @ gaussian_weight(units, inputs.shape[1]).double().T).relu()
    hessian = features.T @ features / len(features) + ridge * torch.eye(units)
    pull = features.T @ targets / len(features)
    optimum = torch.linalg.solve(hessian, pull)
    # In units of the fastest mode, so that the integration is accurate for any `ridge`.
    times = torch.linspace(0, 12, 61, dtype=torch.float64) / torch.linalg.eigvalsh(hessian)[-1]
    path = _path(_flow, lambda head: hessian @ head - pull, torch.zeros_like(optimum), times, 4)
    left = (path - optimum).square().sum((1, 2)) / optimum.square().sum()
    bound = (-2 * ridge * times).exp()
    rows = [
        Row("squared_distance", f"at time {times[-1]:.3g}", left[-1], "<=", bound[-1]),
        Row("squared_distance_over_bound", "largest", (left / bound)[1:].max(), "<=", 1),
    ]
    figure, (ax,) = panels(1, 1)
    ax.semilogy(times, left, label="flow")
    ax.semilogy(times, bound, "k:", label="exp(-2 lambda t)")
    label(ax, f"Ridge head, lambda = {ridge}", "time", "squared distance to the optimum, relative")
    return rows, figure


def run(job: Job, samples: int, step: float, steps: int, halvings: int, units: int, ridge: float) -> None:
    check_counts(steps=steps, halvings=halvings, units=units)
    check_counts(3, samples=samples)
    check_positive(step=step, ridge=ridge)
    inputs, labels = job.data.held_out(samples)
    batch, times = (inputs.double(), labels), step * torch.arange(steps + 1, dtype=torch.float64)
    descent, descent_figure = _against_step(job.model().double().eval(), batch, times, halvings)
    convex, convex_figure = _ridge(batch, units, ridge)
    claim = partial(judge, descent + convex, source="Lecture notes")
    claims = [
        claim("Descent's gap to the flow is proportional to its step", quantity="gap_slope", slack=0.1),
        claim("On a strongly convex risk, the flow converges exponentially", quantity="squared_distance_over_bound"),
    ]
    publish(job, descent + convex, {"descent_and_flow": descent_figure, "strongly_convex": convex_figure}, claims)
