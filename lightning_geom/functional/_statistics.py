"""Summaries of per-pair and per-sample values, in which NaN or infinity marks an undefined case."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

HISTOGRAM_BINS = 40
_HISTOGRAM_VALUES = 1 << 16
_THINNED = 4096


def defined(values: Tensor) -> Tensor:
    # A finite sum shows that nothing is missing, at a tenth of the cost of a mask.
    return values if math.isfinite(values.sum()) else values[values.isfinite()]


def median(values: Tensor) -> Tensor:
    """The usual median. `torch.median` takes the lower of the two middle values."""
    count = len(values)
    if count == 0:
        return values.new_tensor(math.nan)
    if values.is_cuda:  # A GPU sorts faster than it selects.
        return values.sort().values[(count - 1) // 2 : count // 2 + 1].mean()
    below = 0
    if count > 4 * _THINNED:
        # Bracket the middle from a thinned copy, and search only what lies inside the bracket.
        thinned = values[:: count // _THINNED].contiguous()
        low, high = (thinned.kthvalue(int(share * len(thinned))).values for share in (0.475, 0.525))
        above_low = values >= low
        skipped, inside = count - int(above_low.count_nonzero()), values[above_low.logical_and_(values <= high)]
        if skipped <= (count - 1) // 2 and count // 2 < skipped + len(inside):
            values, below = inside, skipped
    lower, upper = (values.kthvalue(rank + 1 - below).values for rank in ((count - 1) // 2, count // 2))
    return (lower + upper) / 2


def ranks(values: Tensor) -> Tensor:
    """Ranks about their mean. Tied values share theirs."""
    ordered, order = values.sort()
    _, group, sizes = ordered.unique_consecutive(return_inverse=True, return_counts=True)
    return torch.empty_like(values).scatter_(0, order, (sizes.cumsum(0) - (sizes.double() + len(values)) / 2)[group])


def histogram(values: Tensor) -> tuple[Tensor, Tensor]:
    """Counts and edges. The outer bins stretch to the extremes, so that outliers cannot squash the rest."""
    values = values[:: -(-len(values) // _HISTOGRAM_VALUES)].contiguous().cpu()
    thinned = values[:: -(-len(values) // 2048)]
    low, high = (float(thinned.topk(1 + len(thinned) // 1000, largest=top).values[-1]) for top in (False, True))
    padding = max(0.0, 1e-3 * max(abs(low), abs(high), 1e-6) - (high - low)) / 2
    low, high = low - padding, high + padding
    bins = ((values - low) * (HISTOGRAM_BINS / (high - low))).clamp_(0, HISTOGRAM_BINS - 1).long()
    edges = torch.linspace(low, high, HISTOGRAM_BINS + 1, dtype=torch.float64, device="cpu")
    least, most = values.aminmax()
    edges[0], edges[-1] = min(low, float(least)), max(high, float(most))
    return bins.bincount(minlength=HISTOGRAM_BINS), edges


@dataclass
class Results:
    """Quantities of one layer, the values behind those that get a histogram, and the cases left out."""

    scalars: dict[str, Tensor] = field(default_factory=dict)
    distributions: dict[str, Tensor] = field(default_factory=dict)
    skipped: dict[str, int] = field(default_factory=dict)
    angle_map: Tensor | None = None

    def keep(self, name: str, values: Tensor, draw: bool = False) -> Tensor:
        """Drop and count the undefined values."""
        kept = defined(values)
        self.skipped[name] = len(values) - len(kept)
        if draw and len(kept):
            self.distributions[name] = kept
        return kept

    def mean(self, name: str, values: Tensor, draw: bool = False) -> None:
        self.scalars[name] = self.keep(name, values, draw).mean()

    def median(self, name: str, values: Tensor, draw: bool = False) -> None:
        self.scalars[name] = median(self.keep(name, values, draw))
