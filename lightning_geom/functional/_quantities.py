"""The definitions of the distortion and boundary quantities."""

import math
from functools import cached_property

import torch
from torch import Tensor

from lightning_geom.functional._arithmetic import seeded
from lightning_geom.functional._boundary import BoundaryPoints, Classes, find_boundary
from lightning_geom.functional._cloud import SPACES, PointCloud, Space
from lightning_geom.functional._pairs import Pairs
from lightning_geom.functional._statistics import Results, ranks

_ANGLE_MAP_BINS = 24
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


class Geometry:
    """The samples in one space. As a reference, it serves many layers from one computation."""

    def __init__(self, cloud: PointCloud, samples: Samples) -> None:
        self.cloud, self.samples = cloud, samples
        self._pairs: dict[Space, Tensor] = {}
        self._boundaries: dict[Space, BoundaryPoints] = {}

    @cached_property
    def control(self) -> "Geometry":
        return Geometry(self.cloud, self.samples.control)

    def pair_values(self, space: Space) -> Tensor:
        if space not in self._pairs:
            self._pairs[space] = self.samples.pairs.values(self.cloud, space)
        return self._pairs[space]

    @cached_property
    def angle_ranks(self) -> Tensor:
        return ranks(self.pair_values("angle")[self.samples.pairs.sample])

    def boundary(self, space: Space) -> BoundaryPoints:
        assert self.samples.classes is not None
        if space not in self._boundaries:
            self._boundaries[space] = find_boundary(self.cloud, self.samples.classes, space)
        return self._boundaries[space]


def scale(layer: Geometry, reference: Geometry) -> Tensor:
    """The mean squared distance is a fixed multiple of the squared radius, so this covers every pair."""
    return (layer.cloud.radius / reference.cloud.radius).nan_to_num(math.nan, math.nan)


def _compare_pairs(found: Results, space: Space, after: Tensor, before: Tensor, intra: int | None) -> Tensor:
    ratio, difference = after / before, after - before
    parts = {"": slice(None)}
    if intra is not None:
        parts |= {"_intra": slice(intra), "_inter": slice(intra, None)}
    for suffix, part in parts.items():
        found.median(f"{space}_ratio{suffix}", ratio[part], draw=True)
        found.mean(f"{space}_difference{suffix}", difference[part], draw=True)
    return difference


def euclidean_results(layer: Geometry, reference: Geometry) -> Results:
    gain = scale(layer, reference)
    found = Results({"scale": gain})
    after, before = layer.pair_values("euclidean") / gain, reference.pair_values("euclidean")
    logs = found.keep("euclidean_distortion", (after / before).log_())
    found.scalars["euclidean_distortion"] = logs.std(correction=0) if len(logs) else gain.new_tensor(math.nan)
    _compare_pairs(found, "euclidean", after, before, layer.samples.pairs.intra)
    return found


def _angle_map(after: Tensor, before: Tensor) -> Tensor:
    """Rows of (mean angle before, mean angle after, its standard deviation), by bins of the angle before."""
    low, high = before.aminmax()
    before, after = before.cpu(), after.cpu()
    bins = ((before - float(low)) * (_ANGLE_MAP_BINS / (float(high - low) * 1.001 + 1e-12))).long()
    counts = bins.bincount()
    x, y, squares = (bins.bincount(values) / counts for values in (before, after, after.square()))
    return torch.stack([x, y, (squares - y.square()).clamp_(min=0).sqrt_()], 1)[counts > 0]


def angle_results(layer: Geometry, reference: Geometry) -> Results:
    found, pairs = Results(), layer.samples.pairs
    after, before = layer.pair_values("angle"), reference.pair_values("angle")
    difference = _compare_pairs(found, "angle", after, before, pairs.intra)
    found.mean("angle_distortion", difference.abs())
    usable = pairs.sample[difference[pairs.sample].isfinite()]
    after, before = after[usable], before[usable]
    x, y = ranks(after), reference.angle_ranks if len(usable) == len(pairs.sample) else ranks(before)
    found.scalars["angle_order"] = x @ y / (x.norm() * y.norm())
    found.skipped["angle_order"] = len(pairs.sample) - len(usable)
    if len(usable):
        found.angle_map = _angle_map(after, before)
    return found


def boundary_results(layer: Geometry, reference: Geometry | None) -> Results:
    found = Results()
    for space in SPACES:
        for side in ("farthest_intra", "closest_inter"):
            name, after = f"{side}_{space}", getattr(layer.boundary(space), side)
            found.mean(name, after)
            if reference is not None:
                before = getattr(reference.boundary(space), side)
                if space == "euclidean":
                    after = after / scale(layer, reference)
                found.median(f"{name}_ratio", after / before, draw=True)
                found.mean(f"{name}_difference", after - before, draw=True)
    points = layer.boundary("euclidean")
    found.median("boundary_margin", points.closest_inter / points.farthest_intra)
    return found


def control_results(layer: Geometry, reference: Geometry | None) -> Results:
    """The boundary quantities with permuted labels, as `<name>_control`, and the real ones over those."""
    real = boundary_results(layer, None)
    control = boundary_results(layer.control, None if reference is None else reference.control)
    found = Results(distributions={f"{name}_control": values for name, values in control.distributions.items()})
    for lift, name in LIFTS.items():
        found.scalars[lift] = (real.scalars[name] / control.scalars[name]).nan_to_num(math.nan, math.nan)
        found.skipped[lift] = real.skipped[name]
    for name in (name for name in CONTROLLED if name in control.scalars):
        found.scalars[f"{name}_control"] = control.scalars[name]
        found.skipped[f"{name}_control"] = control.skipped[name]
    return found
