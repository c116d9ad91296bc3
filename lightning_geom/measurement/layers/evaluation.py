"""Computing the quantities of one rank's layers from their rows: one by one on a CPU, and in stacks on a GPU."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lightning_geom._errors import Note, describe, is_out_of_memory
from lightning_geom.functional._arithmetic import full_precision
from lightning_geom.functional._cloud import Cloud, PointCloud, Stack
from lightning_geom.functional._map import map_sketch, map_stride
from lightning_geom.functional._neighbours import chance_accuracy
from lightning_geom.functional._quantities import Geometry, Samples
from lightning_geom.functional._spectrum import GramOnly
from lightning_geom.functional._units import Units, mean_share
from lightning_geom.measurement.layers.assignment import LayerAssignment
from lightning_geom.measurement.layers.results import (
    DeviceResults,
    LayerResult,
    Values,
    fetch,
    layer_result,
    result_values,
)
from lightning_geom.measurement.options import Options
from lightning_geom.measurement.start import reference as cka_reference
from lightning_geom.metrics._registry import LayerView, Quantities
from lightning_geom.probing.reading.capture import Captured
from lightning_geom.probing.reading.plan import Plan
from lightning_geom.probing.samples.labels import LabelChoice
from lightning_geom.probing.samples.sources import split_evenly


@dataclass
class ProbeCache:
    """What all measurements of one probe have in common.

    Attributes:
        chance: The `knn_accuracy` of random neighbours.
        colours: The class or the first target of each point of a map.
        inputs: By input, its geometry at the last measurement.
        reference_norms: By packed CKA reference, the squared norm of its Gram matrix.
    """

    samples: Samples
    chance: float
    colours: list[Any]
    inputs: dict[str, Geometry[PointCloud]] = field(default_factory=dict)
    reference_norms: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)

    @classmethod
    def of(cls, count: int, device: torch.device, labels: LabelChoice, seed: int) -> "ProbeCache":
        codes = None
        colours: list[Any] = []
        if (classes := labels.classes) is not None:
            # Strings become 0, 1, 2, ... for users' quantities.
            numbers = {name: number for number, name in enumerate(sorted(set(classes)))}
            codes = torch.tensor([numbers[c] if isinstance(c, str) else int(c) for c in classes], device=device)
            colours = [str(name) for name in classes]
        elif labels.targets is not None:
            colours = labels.targets[:, 0].tolist()
        targets = None if labels.targets is None else labels.targets.to(device)
        samples = Samples(count, codes, device, seed, targets)
        return cls(samples, chance_accuracy(classes or []), colours[:: map_stride(count)])


@dataclass(frozen=True)
class _Layer:
    sketched: Geometry[PointCloud]
    exact: Geometry[PointCloud]
    units: Units | None

    def view(self, is_exact: bool) -> LayerView:
        return LayerView(self.exact if is_exact else self.sketched, _units=self.units)


@dataclass
class RankResult:
    """One rank's part of a measurement. `new_references` are those of the layers that had no CKA reference."""

    layers: dict[str, LayerResult]
    new_references: dict[str, Tensor]
    failures: list[Note]


@dataclass
class Evaluation:
    """The computation of one measurement on one rank.

    Attributes:
        cka_references: By layer. One that is missing is made from the present rows. With None, there is no CKA.
        raises: Whether a quantity that fails ends the measurement.
    """

    captured: Captured
    plan: Plan
    options: Options
    assignment: LayerAssignment
    cache: ProbeCache
    cka_references: Mapping[str, Tensor] | None
    raises: bool
    draws_maps: bool

    def __post_init__(self) -> None:
        self._specs = {layer.name: layer for layer in self.plan.layers}
        self._sketch = self.options.sketch()
        self._references = self.assignment.references
        self._new_references: dict[str, Tensor] = {}
        self._failures: list[Note] = []

    def _layer(self, name: str, dtype: torch.dtype | None) -> _Layer:
        rows = self.captured.rows[name]
        narrow = rows
        if self._sketch is not None and rows.shape[1] > self._sketch.width:
            narrow = self._sketch.into(rows.new_empty(len(rows), self._sketch.width), rows)
        geometry = Geometry(PointCloud(narrow, dtype=dtype), self.cache.samples)
        if self._specs[name].is_input and dtype is None:
            # Most inputs stay the same, but an embedding that serves as one does change.
            if name in self.cache.inputs and torch.equal(self.cache.inputs[name].cloud.rows, narrow):
                geometry = self.cache.inputs[name]
            self.cache.inputs[name] = geometry
        exact = geometry if narrow is rows else Geometry(PointCloud(rows), self.cache.samples)
        return _Layer(geometry, exact, self.captured.units.get(name))

    def _cka_reference(self, name: str, cloud: PointCloud, dtype: torch.dtype | None) -> Cloud | None:
        if self.cka_references is None or not self.options.needs("start"):
            return None
        if (packed := self.cka_references.get(name)) is None:
            packed = self._new_references[name] = cka_reference.pack(cloud)
        if cka_reference.row_count(packed) != len(cloud):  # A stored start may include unlabelled samples.
            return None
        reference = cka_reference.unpack(packed, cloud.rows.device, dtype)
        if dtype is None:  # A stack computes its own norms.
            if packed not in self.cache.reference_norms:
                self.cache.reference_norms[packed] = reference.gram_square
            reference.gram_square = self.cache.reference_norms[packed]
        return reference

    def _evaluate(self, view_for: Callable[[Quantities], LayerView | None]) -> Values:
        """Run each quantity function on its view, unless it has none or the view lacks what it needs."""
        results = {}
        for number, entry in enumerate(self.options.quantities):
            if (view := view_for(entry)) is None or not all(map(view._has, entry.needs)):
                continue
            try:
                results[number] = entry.evaluate(view)
            except Exception as error:
                if self.raises or is_out_of_memory(error):
                    raise
                self._failures.append(Note(f"The metric {entry.title} failed: {describe(error)}", is_fault=True))
        return result_values(results)

    def _values_of_layer(
        self, name: str, layer_at: Callable[[str], _Layer], cka: Cloud | None, is_stacked: bool
    ) -> Values:
        """Return the values of one layer. If it `is_stacked`, only those that its stack cannot compute."""
        spec = self._specs[name]
        layer = layer_at(name)

        def view_for(entry: Quantities) -> LayerView | None:
            if is_stacked and entry.stacks:
                return None
            if entry.is_costly and not entry.is_named and name != self.plan.features:
                return None
            is_exact = "exact" in entry.needs
            others = self._references.get(name), self.assignment.partners.get(name)
            reference, partner = (None if other is None else layer_at(other).view(is_exact) for other in others)
            return replace(layer.view(is_exact), reference=reference, partner=partner, _start=cka)

        values = self._evaluate(view_for)
        if not is_stacked:
            values |= self._radius_and_map(layer.sketched)
        is_averaged = (
            self.plan.tokens is None and spec.token_axis is not None and spec.pooling in (None, "auto", "mean")
        )
        if is_averaged and layer.units is not None and not spec.is_signal:
            values["token cosine",] = mean_share(layer.sketched.cloud.rows, spec.width, layer.units)
        return values

    def _radius_and_map(self, geometry: Geometry) -> Values:
        values: Values = {("radius",): geometry.cloud.radius}
        if self.draws_maps:
            values["map",] = map_sketch(geometry)
        return values

    def _one_by_one(self, names: list[str]) -> dict[str, Values]:
        """Compute each layer exactly. Its rows are freed once nothing is compared with it any more."""
        results = DeviceResults()
        kept: dict[str, _Layer] = {}

        def layer_at(name: str) -> _Layer:
            if name not in kept:
                kept[name] = self._layer(name, None)
                del self.captured.rows[name]
            return kept[name]

        for number, name in enumerate(names):
            cka = self._cka_reference(name, layer_at(name).sketched.cloud, None)
            results.add(name, self._values_of_layer(name, layer_at, cka, is_stacked=False))
            later = names[number + 1 :]
            for done in kept.keys() - {*later, *self.assignment.compared_with(later)}:
                del kept[done]
        return results.fetch()

    def _add_stack(
        self, names: list[str], results: DeviceResults, inputs: dict[tuple[str, ...], Geometry[Stack]]
    ) -> None:
        """Compute these layers together. `inputs` gets the stack of an input, for the layers that follow."""
        layer_at = cache(partial(self._layer, dtype=torch.float64))

        def stack_of(members: Sequence[str]) -> Geometry[Stack]:
            return Geometry(Stack([layer_at(name).sketched.cloud for name in members]), self.cache.samples)

        cka_grams = []
        for name in names:
            cloud = layer_at(name).sketched.cloud
            cka = self._cka_reference(name, cloud, torch.float64)
            results.add(name, self._values_of_layer(name, layer_at, cka, is_stacked=True))
            if cka is not None:
                cka_grams.append(cka.gram)
            cloud.keep_only_products()
        geometry = stack_of(names)
        reference = None
        if self._specs[names[0]].is_input:
            inputs[tuple(names)] = geometry
        else:
            others = tuple(self._references[name] for name in names)
            others = others[:1] if len(set(others)) == 1 else others
            reference = inputs.get(others) or stack_of(others)
        cka_stack = GramOnly(torch.stack(cka_grams)) if cka_grams else None
        view = LayerView(geometry, None if reference is None else LayerView(reference), cka_stack)
        values = self._evaluate(lambda entry: view if entry.stacks else None) | self._radius_and_map(geometry)
        # Only now, since a stack finds that it has lost digits as it computes its matrices.
        values["doubtful",] = geometry.cloud.doubtful | (False if reference is None else reference.cloud.doubtful)
        results.add_stack(names, values)

    def _in_stacks(self, names: list[str], size: int) -> dict[str, Values]:
        """Compute `size` layers at a time, and wait for the device once. A layer that lost digits is then redone."""
        results = DeviceResults()
        inputs: dict[tuple[str, ...], Geometry[Stack]] = {}
        for name in names:
            if self._specs[name].is_input:
                self._add_stack([name], results, inputs)
        for part in split_evenly([name for name in names if not self._specs[name].is_input], size):
            self._add_stack(part, results, inputs)
        found = results.fetch()
        return found | self._one_by_one([name for name in names if found[name]["doubtful",]])

    @full_precision()
    def run(self, names: list[str], stack_size: int) -> RankResult:
        """Compute these layers. With a `stack_size` of 0, they are computed one by one."""
        found = self._in_stacks(names, stack_size) if stack_size else self._one_by_one(names)
        arrays = zip(self._new_references, fetch(list(self._new_references.values())), strict=True)
        new_references = {name: cka_reference.shrunk(torch.tensor(array, device="cpu")) for name, array in arrays}
        return RankResult({name: layer_result(found[name]) for name in names}, new_references, self._failures)
