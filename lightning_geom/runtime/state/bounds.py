"""Checking an operation's arguments on the host, before its kernel can fail an assert.

On CUDA an index out of range is a device-side assert. It cannot be caught, and every later call of the process fails,
training included. A probe may hold labels or token ids that the model has never seen, and trial passes change samples.
The checks run on every device, so that all give the same numbers and the same messages.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lightning_geom._errors import ProbeError

Arguments = tuple[Any, ...]


def _check_range(indices: Tensor, low: int, end: int) -> None:
    if indices.numel() == 0:
        return
    smallest, largest = torch.stack(torch.aminmax(indices)).tolist()
    if smallest < low or largest >= end:
        raise ProbeError(f"index {smallest if smallest < low else largest} is out of range for a size of {end}")


def _axis_size(tensor: Tensor, axis: int) -> int:
    return tensor.shape[axis] if tensor.ndim else 1


def _check_table(weight: Tensor, indices: Tensor, *_: Any) -> None:
    _check_range(indices, 0, len(weight))


def _check_bags(weight: Tensor, indices: Tensor, offsets: Tensor, *_: Any) -> None:
    _check_table(weight, indices)
    _check_range(offsets, 0, len(indices) + 1)


def _check_axis(tensor: Tensor, axis: int, indices: Tensor, *_: Any) -> None:
    _check_range(indices, 0, _axis_size(tensor, axis))


def _check_axis_from_either_end(tensor: Tensor, axis: int, indices: Tensor, *_: Any) -> None:
    _check_range(indices, -_axis_size(tensor, axis), _axis_size(tensor, axis))


def _check_flat(tensor: Tensor, indices: Tensor, *_: Any) -> None:
    _check_range(indices, -tensor.numel(), tensor.numel())


def _check_subscript(tensor: Tensor, subscripts: Sequence[Tensor | None], *_: Any) -> None:
    axis = 0
    for subscript in subscripts:
        if subscript is not None and subscript.dtype in (torch.bool, torch.uint8):
            axis += subscript.ndim  # torch compares a mask's shape on the host.
            continue
        if subscript is not None and axis < tensor.ndim:
            _check_axis_from_either_end(tensor, axis, subscript)
        axis += 1


def _check_masked_scatter(tensor: Tensor, mask: Tensor, source: Tensor) -> None:
    if (needed := int(mask.expand_as(tensor).sum())) > source.numel():
        raise ProbeError(f"the mask selects {needed} entries, and the source has {source.numel()}")


def _check_probabilities(*tensors: Tensor) -> None:
    if not all(bool(((tensor >= 0) & (tensor <= 1)).all()) for tensor in tensors):
        raise ProbeError("a probability is not between 0 and 1")


def _check_not_negative(values: Tensor, *_: Any) -> None:
    if not bool(((values >= 0) & values.isfinite()).all()):
        raise ProbeError("a value is negative, infinite or NaN")


def _check_multinomial(weights: Tensor, *_: Any) -> None:
    _check_not_negative(weights)
    if not bool(weights.any(-1).all()):
        raise ProbeError("all weights of a draw are 0")


def _check_assert(condition: Tensor, message: str = "an assert of the model fails") -> None:
    if not bool(condition):
        raise ProbeError(message)


def _check_bernoulli(tensor: Tensor, probability: Any = None, *_: Any) -> None:
    chances = tensor if probability is None else probability
    if isinstance(chances, Tensor):
        _check_probabilities(chances)


_CHECKS: dict[str, Callable[..., None]] = {
    **dict.fromkeys(("embedding", "embedding_renorm"), _check_table),
    **dict.fromkeys(("_embedding_bag", "_embedding_bag_forward_only"), _check_bags),
    **dict.fromkeys(("gather", "scatter", "scatter_add", "scatter_reduce"), _check_axis),
    **dict.fromkeys(("index_select", "index_add", "index_copy", "index_reduce"), _check_axis),
    **dict.fromkeys(("index", "_unsafe_index", "index_put", "_index_put_impl", "_unsafe_index_put"), _check_subscript),
    **dict.fromkeys(("take", "put"), _check_flat),
    **dict.fromkeys(("poisson", "repeat_interleave"), _check_not_negative),
    "index_fill": _check_axis_from_either_end,
    "masked_scatter": _check_masked_scatter,
    "multinomial": _check_multinomial,
    "bernoulli": _check_bernoulli,
    "binary_cross_entropy": lambda scores, targets, *_: _check_probabilities(scores, targets),
    "multilabel_margin_loss_forward": lambda scores, labels, *_: _check_range(labels, -1, scores.shape[-1]),
    "_ctc_loss": lambda scores, labels, *_: _check_range(labels.clamp(min=0), 0, scores.shape[-1]),
    "max_unpool2d": lambda _, indices, size: _check_range(indices, 0, size[0] * size[1]),
    "_assert_async": _check_assert,
}
_CLASS_LOSSES = ("nll_loss_forward", "nll_loss2d_forward", "multi_margin_loss")


@cache
def operation_name(operation: Any) -> str:
    """Return "index_put" for `aten.index_put_.default`: the name without its overload and its mark of in-place."""
    return str(operation.__name__.partition(".")[0].removesuffix("_"))


def _with_fitting_labels(name: str, args: Arguments) -> Arguments:
    """Give class 0 to the labels for which the head has no output.

    Nothing that is measured comes after a class loss, and a probe from an earlier task is meant to have other classes.
    """
    scores, labels = args[:2]
    classes = scores.shape[1 if scores.ndim > 1 else 0]
    fits = (labels >= 0) & (labels < classes)
    if name != "multi_margin_loss":
        fits |= labels == args[4]  # `ignore_index`.
    if torch.is_grad_enabled() and scores.requires_grad:  # The backward pass would get the labels as they were.
        _check_range(labels[~fits], 0, classes)
    return (scores, labels.where(fits, 0), *args[2:])


def safe_arguments(operation: Any, args: Arguments) -> Arguments:
    """Return arguments with which `operation` fails no assert in its kernel, or raise `ProbeError`."""
    name = operation_name(operation)
    if (name not in _CHECKS and name not in _CLASS_LOSSES) or operation.namespace != "aten":
        return args
    if operation is torch.ops.aten.bernoulli_.float:  # It fills its tensor, and leaves out a probability of 0.5.
        return args
    # A distributed or nested tensor has rules of its own, and a meta tensor has no values.
    if any(isinstance(arg, Tensor) and (arg.is_meta or arg.is_nested or hasattr(arg, "placements")) for arg in args):
        return args
    try:
        if name in _CLASS_LOSSES:
            return _with_fitting_labels(name, args)
        _CHECKS[name](*args)
    except ProbeError as error:
        raise ProbeError(f"in `{name}`, {error}") from None
    return args
