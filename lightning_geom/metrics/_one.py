"""One quantity of a metric that gives several."""

from functools import partial
from typing import Any

from torch import Tensor
from torchmetrics import Metric
from torchmetrics.metric import CompositionalMetric


def _pick(name: str, values: dict[str, Tensor]) -> Tensor:
    return values[name]


class OneQuantity(CompositionalMetric):
    """Its result is a tensor, as `self.log` demands. Unlike torchmetrics' own indexing, it can be pickled."""

    def __init__(self, metric: Metric, name: str) -> None:
        super().__init__(partial(_pick, name), metric, None)
        self._name = name

    def compute(self) -> Any:
        # Lightning reads the result from here, where the parent class does not put it.
        self._computed = super().compute()
        return self._computed

    def reset(self) -> None:
        super().reset()
        self._computed = self._forward_cache = None

    def __repr__(self) -> str:
        return f"{self.metric_a!r}[{self._name!r}]"
