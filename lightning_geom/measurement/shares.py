"""Which rank computes which layers."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import accumulate

from lightning_geom.probing.layers.plan import Plan
from lightning_geom.probing.layers.rows import Readers, stored_width
from lightning_geom.probing.layers.sketch import Sketch
from lightning_geom.probing.layers.taps import Tap

# The statistics of a layer's pairs take about as long as the products of this many columns.
_FIXED_COST = 4096


def _references(taps: list[Tap], reference: str) -> dict[str, str]:
    """Each layer's own input, the previous layer from that, or one layer for all."""
    previous: dict[str, str] = {}
    found = {}
    for tap in taps:
        if tap.input is not None:
            named = {"input": tap.input, "previous": previous.get(tap.input, tap.input)}
            found[tap.name] = named.get(reference, reference)
            previous[tap.input] = tap.name
    return found


@dataclass(frozen=True)
class Shares:
    """All by layer. An input has no reference, and only the second layer of `pairs` has a partner."""

    owners: dict[str, int]
    references: dict[str, str]
    partners: dict[str, str]

    @classmethod
    def of(cls, plan: Plan, reference: str, sketch: Sketch | None, world_size: int) -> "Shares":
        """Each rank gets a run of neighbours, which may be each other's references. An input counts as no work."""
        costs = [0 if tap.input is None else _FIXED_COST + stored_width(tap, sketch) for tap in plan.taps]
        middles = [end - cost / 2 for end, cost in zip(accumulate(costs), costs, strict=True)]
        ranks = [int(world_size * middle / max(1, sum(costs))) for middle in middles]
        owners = {tap.name: rank for tap, rank in zip(plan.taps, ranks, strict=True)}
        partners = {} if plan.pairs is None else {plan.pairs[1]: plan.pairs[0]}
        return cls(owners, _references(plan.taps, reference), partners)

    def owned_by(self, rank: int) -> list[str]:
        return [name for name, owner in self.owners.items() if owner == rank]

    def compared_with(self, names: list[str]) -> set[str]:
        return {table[name] for table in (self.references, self.partners) for name in names if name in table}

    @property
    def readers(self) -> Readers:
        found: dict[str, set[int]] = defaultdict(set)
        for name, owner in self.owners.items():
            for other in (name, *self.compared_with([name])):
                found[other].add(owner)
        return dict(found)
