"""Assigning each layer to the rank that computes its quantities."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from lightning_geom.probing.reading.layer_spec import LayerSpec
from lightning_geom.probing.reading.plan import Plan
from lightning_geom.probing.reading.rows import Destinations
from lightning_geom.probing.reading.sketch import Sketch

# The statistics of a layer's pairs take about as long as the products of this many columns.
_FIXED_COST = 4096


def _references(layers: Sequence[LayerSpec], reference: str) -> dict[str, str]:
    """Return what each layer is compared with: its own input, the previous layer from that input, or one for all."""
    previous: dict[str, str] = {}
    found = {}
    for layer in layers:
        if layer.input is not None:
            special = {"input": layer.input, "previous": previous.get(layer.input, layer.input)}
            found[layer.name] = special.get(reference, reference)
            previous[layer.input] = layer.name
    return found


@dataclass(frozen=True)
class LayerAssignment:
    """By layer: its rank, its reference unless it is an input, and its partner if it is the second of `pairs`."""

    ranks: dict[str, int]
    references: dict[str, str]
    partners: dict[str, str]

    @classmethod
    def of(cls, plan: Plan, reference: str, sketch: Sketch | None, world_size: int) -> "LayerAssignment":
        """Give each rank neighbouring layers, which may be each other's references, with about equal work."""
        costs = [0 if layer.is_input else _FIXED_COST + layer.stored_width(sketch) for layer in plan.layers]
        middles = [end - cost / 2 for end, cost in zip(accumulate(costs), costs, strict=True)]
        total = max(1, sum(costs))
        ranks = {
            layer.name: int(world_size * middle / total) for layer, middle in zip(plan.layers, middles, strict=True)
        }
        partners = {} if plan.pairs is None else {plan.pairs[1]: plan.pairs[0]}
        return cls(ranks, _references(plan.layers, reference), partners)

    def layers_of(self, rank: int) -> list[str]:
        return [name for name, owner in self.ranks.items() if owner == rank]

    def compared_with(self, names: list[str]) -> set[str]:
        """Return the references and the partners of these layers."""
        return {table[name] for table in (self.references, self.partners) for name in names if name in table}

    @property
    def destinations(self) -> Destinations:
        found: dict[str, set[int]] = defaultdict(set)
        for name, rank in self.ranks.items():
            for needed in (name, *self.compared_with([name])):
                found[needed].add(rank)
        return dict(found)
