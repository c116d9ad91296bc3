"""Recognising the operations in which a loss compares a network's output with a target, however it is written."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_geom.probing.planning.lineage import Lineage
from lightning_geom.probing.planning.trace import Comparison
from lightning_geom.probing.reading.taps import Operation
from lightning_geom.runtime.state.tensors import ByStorage, operands, unexpanded

_NLL = ("nll_loss_forward", "nll_loss2d_forward")
_DIFFERENCES = ("sub", "rsub", "mse_loss", "smooth_l1_loss", "huber_loss")
# These leave probabilities, or their logarithms, what they are.
_KEEPING = ("clamp", "clamp_min", "add", "sub", "clone", "_to_copy", "_unsafe_view")
_NO_REDUCTION = 0
_MOST_COPIED_ENTRIES = 1 << 20


class _Normalised(NamedTuple):
    """Marks a tensor as the probabilities that the operation `origin` made of logits, or as their logarithms."""

    origin: Operation
    is_logarithm: bool


class ComparisonFinder:
    """Follows probabilities through a pass, and gives a `Comparison` for each operation that is one."""

    def __init__(self, lineage: Callable[[Tensor], Lineage]) -> None:
        self._lineage = lineage
        self._marks: ByStorage[_Normalised] = ByStorage()

    def _follow_probabilities(self, operation: Operation, first: Tensor, result: Tensor) -> None:
        name, mark = operation.name, self._marks.get(first)
        if name in ("_log_softmax", "_softmax", "sigmoid"):
            self._marks[result] = _Normalised(operation, name == "_log_softmax")
        elif name == "logsumexp":  # Logits are their own log-probabilities, but for this number.
            self._marks[first] = _Normalised(operation, True)
        elif mark is not None and (name == "log" or name in _KEEPING):
            self._marks[result] = mark._replace(is_logarithm=mark.is_logarithm or name == "log")

    def _kind(self, name: str, args: tuple[Any, ...], output: Tensor, target: Tensor) -> dict[str, Any] | None:
        """Return the fields of a `Comparison` that depend on the kind of loss, or None if this is none."""
        mark = self._marks.get(output)
        from_logits = {} if mark is None else {"entrance": mark.origin, "takes": "logits"}
        if name in _NLL:
            found = {"kind": "classes", "ignored_label": args[4], "is_reduced": args[3] != _NO_REDUCTION}
            if mark is not None and mark.is_logarithm:
                return found | from_logits
            # Without a reduction, it may serve to pick entries of anything.
            return found | {"takes": "log-probabilities" if found["is_reduced"] else ""}
        if name == "multi_margin_loss":
            return {"kind": "classes"}
        if name.startswith("binary_cross_entropy"):
            place = 4 if name.endswith("logits") else 3
            found = {"kind": "binary", "is_reduced": len(args) <= place or args[place] != _NO_REDUCTION}
            if name.endswith("logits"):
                return found | {"threshold": 0.0, "takes": "logits"}
            return found | {"threshold": 0.5} | from_logits
        if name in _DIFFERENCES:
            return {"kind": "numbers", "is_reduced": name.endswith("loss") and (len(args) < 3 or args[2] != 0)}
        if mark is None or not mark.is_logarithm or (name == "mul" and output.shape != target.shape):
            return None
        if name == "mul" and mark.origin.name == "sigmoid":
            return {"kind": "binary", "threshold": math.log(0.5)} | from_logits
        is_index = name in ("gather", "index") and target.dtype == torch.long
        return {"kind": "classes"} | from_logits if name == "mul" or is_index else None

    def _comparison(self, operation: Operation, args: tuple[Any, ...]) -> Comparison | None:
        name = operation.name
        places = [(0, 2 if name == "gather" else 1), *([(1, 0)] if name in (*_DIFFERENCES, "mul") else [])]
        for output_argument, target_argument in places:
            output, targets = args[output_argument], list(operands(args[target_argument : target_argument + 1]))
            if not isinstance(output, Tensor) or not targets or not output.ndim:
                continue
            target = targets[-1]
            ours, theirs = self._lineage(output), self._lineage(target)
            if not ours.depth or not theirs.fields or theirs.depth or theirs.modules:
                continue
            if (details := self._kind(name, args, output, target)) is None:
                continue
            if details.get("takes"):
                details.setdefault("entrance", operation)
            target = unexpanded(target)
            return Comparison(
                operation=operation,
                output_argument=output_argument,
                target_argument=target_argument,
                output=ours,
                target=theirs,
                output_shape=tuple(unexpanded(output).shape),
                target_shape=tuple(target.shape),
                target_values=target.detach().cpu().clone() if target.numel() <= _MOST_COPIED_ENTRIES else None,
                **details,
            )
        return None

    def see(self, operation: Operation, args: tuple[Any, ...], results: list[Tensor]) -> Comparison | None:
        if not args:
            return None
        found = self._comparison(operation, args) if len(args) > 1 else None
        if found is None and results and isinstance(args[0], Tensor) and self._lineage(args[0]).depth:
            self._follow_probabilities(operation, args[0], results[0])
        return found
