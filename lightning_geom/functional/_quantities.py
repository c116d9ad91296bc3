"""The definitions of the distortion and boundary quantities."""

import math
from functools import cached_property
from typing import Generic, TypeVar

import torch
from torch import Tensor

from lightning_geom.functional._arithmetic import seeded
from lightning_geom.functional._boundary import Classes, boundary_values
from lightning_geom.functional._cloud import SPACES, Cloud, Space
from lightning_geom.functional._pairs import Pairs
from lightning_geom.functional._statistics import Results, masked, mean, ranks

C = TypeVar("C", bound=Cloud, covariant=True)

_ANGLE_MAP_BINS = 24
# With a smaller margin under permuted labels, most samples all but coincide, and a lift divides by about 0.
_LEAST_MARGIN = 0.003
LIFTS = {
    "boundary_margin_lift": "boundary_margin",
    "closest_inter_lift": "closest_inter_euclidean",
    "farthest_intra_lift": "farthest_intra_euclidean",
}
CONTROLLED = (
    "boundary_margin",
    *(f"{side}_{space}_ratio" for side in ("farthest_intra", "closest_inter") for space in SPACES),
)


class Samples:
    """What the layers of one probe have in common: its classes or its N x K targets, and its pairs."""

    def __init__(
        self, count: int, codes: Tensor | None, device: torch.device, seed: int, targets: Tensor | None = None
    ) -> None:
        self.count, self.codes, self.device, self.seed, self.targets = count, codes, device, seed, targets
        self.classes = None if codes is None else Classes(codes)

    @cached_property
    def control(self) -> "Samples":
        """The same samples with their labels permuted, so that the classes keep their sizes and mean nothing."""
        assert self.codes is not None
        order = torch.randperm(self.count, generator=seeded("control", self.seed), device="cpu")
        return Samples(self.count, self.codes[order.to(self.device)], self.device, self.seed)

    @cached_property
    def pairs(self) -> Pairs:
        return Pairs(self.count, self.codes, self.device, self.seed)


class Geometry(Generic[C]):
    """The samples in one space, or in a stack of them. As a reference, it serves many layers from one computation."""

    def __init__(self, cloud: C, samples: Samples) -> None:
        self.cloud, self.samples = cloud, samples
        self.boundary_results: dict[Geometry | None, Results] = {}
        self._pairs: dict[Space, Tensor] = {}
        self._boundaries: dict[Space, dict[str, Tensor]] = {}

    @cached_property
    def control(self) -> "Geometry[C]":
        return Geometry(self.cloud, self.samples.control)

    def _without_rounding(self, values: Tensor, space: Space) -> Tensor:
        """Give parallel rows the angle 0, so that no ratio or rank is one of rounding errors."""
        return torch.threshold(values, self.cloud.least_angle, 0) if space == "angle" else values

    def pair_values(self, space: Space) -> Tensor:
        if space not in self._pairs:
            self._pairs[space] = self._without_rounding(self.samples.pairs.values(self.cloud, space), space)
        return self._pairs[space]

    @cached_property
    def sampled_angles(self) -> Tensor:
        return self.pair_values("angle").index_select(-1, self.samples.pairs.sample)

    @cached_property
    def angle_ranks(self) -> Tensor:
        return ranks(self.sampled_angles)

    def boundary(self, space: Space) -> dict[str, Tensor]:
        assert self.samples.classes is not None
        if space not in self._boundaries:
            sides = boundary_values(self.cloud, self.samples.classes, space)
            self._boundaries[space] = {side: self._without_rounding(values, space) for side, values in sides.items()}
        return self._boundaries[space]


def scale(layer: Geometry, reference: Geometry) -> Tensor:
    """The mean squared distance is a fixed multiple of the squared radius, so this covers every pair."""
    return masked(layer.cloud.radius / reference.cloud.radius)


def _compare_pairs(
    found: Results, space: Space, after: Tensor, before: Tensor, intra: int | None
) -> tuple[Tensor, ...]:
    ratio, difference = after / before, after - before
    parts = {"": slice(None)}
    if intra is not None:
        parts |= {"_intra": slice(intra), "_inter": slice(intra, None)}
    for suffix, part in parts.items():
        found.median(f"{space}_ratio{suffix}", ratio[..., part], draw=True)
        found.mean(f"{space}_difference{suffix}", difference[..., part], draw=True)
    return ratio, difference


def euclidean_results(layer: Geometry, reference: Geometry) -> Results:
    gain, distances = scale(layer, reference), layer.pair_values("euclidean")
    found = Results({"scale": gain, "euclidean_distortion": gain})  # The second holds its place in the order.
    after, before = distances / gain[..., None].to(distances.dtype), reference.pair_values("euclidean")
    ratio, _ = _compare_pairs(found, "euclidean", after, before, layer.samples.pairs.intra)
    logs = found.keep("euclidean_distortion", ratio.log())
    found.scalars["euclidean_distortion"] = mean(logs.sub_(mean(logs)[..., None]).square_()).sqrt()
    return found


def _angle_map(after: Tensor, before: Tensor) -> Tensor:
    """Rows of (mean angle before, mean angle after, its standard deviation), by bins of the angle before."""
    after, before = after.double(), before.double()
    low, high = before.nan_to_num(math.inf).amin(-1, keepdim=True), before.nan_to_num(-math.inf).amax(-1, keepdim=True)
    bins = ((before - low) * (_ANGLE_MAP_BINS / ((high - low) * 1.001 + 1e-12))).nan_to_num_(_ANGLE_MAP_BINS).long()
    values = torch.stack([torch.ones_like(after), before, after, after.square()])
    sums = values.new_zeros(*values.shape[:-1], _ANGLE_MAP_BINS + 1).scatter_add_(-1, bins.expand_as(values), values)
    x, y, squares = sums[1:, ..., :-1] / sums[0, ..., :-1]
    return torch.stack([x, y, (squares - y.square()).clamp_(min=0).sqrt_()], -1)


def angle_results(layer: Geometry, reference: Geometry) -> Results:
    found, intra = Results(), layer.samples.pairs.intra
    _, difference = _compare_pairs(found, "angle", layer.pair_values("angle"), reference.pair_values("angle"), intra)
    found.mean("angle_distortion", difference.abs())
    after, before = layer.sampled_angles, reference.sampled_angles
    if layer.cloud.may_have_nan or reference.cloud.may_have_nan:
        after, before = after + 0 * before, before + 0 * after  # Each takes on the other's NaN.
        x, y = ranks(after), ranks(before)
    else:
        x, y = ranks(after), reference.angle_ranks
    found.scalars["angle_order"] = (x * y).sum(-1) / (x.norm(dim=-1) * y.norm(dim=-1))
    found.skipped["angle_order"] = after.isnan().sum(-1)
    if after.shape[-1]:
        found.angle_map = _angle_map(after, before)
    return found


def boundary_results(layer: Geometry, reference: Geometry | None) -> Results:
    if reference in layer.boundary_results:  # The label control needs them again.
        return layer.boundary_results[reference]
    found = Results()
    for space in SPACES:
        gain = scale(layer, reference)[..., None] if reference is not None and space == "euclidean" else 1
        for side, after in layer.boundary(space).items():
            found.mean(name := f"{side}_{space}", after)
            if reference is not None:
                after, before = after / gain, reference.boundary(space)[side]
                found.median(f"{name}_ratio", after / before, draw=True)
                found.mean(f"{name}_difference", after - before, draw=True)
    points = layer.boundary("euclidean")
    found.median("boundary_margin", points["closest_inter"] / points["farthest_intra"])
    layer.boundary_results[reference] = found
    return found


def control_results(layer: Geometry, reference: Geometry | None) -> Results:
    """The boundary quantities with permuted labels, as `<name>_control`, and the real ones over those."""
    real = boundary_results(layer, reference)
    control = boundary_results(layer.control, None if reference is None else reference.control)
    found = Results(distributions={f"{name}_control": values for name, values in control.distributions.items()})
    for lift, name in LIFTS.items():
        found.scalars[lift] = masked(real.scalars[name] / control.scalars[name])
        found.skipped[lift] = real.skipped[name]
    has_room = control.scalars["boundary_margin"] >= _LEAST_MARGIN
    for lift in ("boundary_margin_lift", "closest_inter_lift"):
        found.scalars[lift] = found.scalars[lift].where(has_room, math.nan)
    for name in (name for name in CONTROLLED if name in control.scalars):
        found.scalars[f"{name}_control"] = control.scalars[name]
        found.skipped[f"{name}_control"] = control.skipped[name]
    return found
