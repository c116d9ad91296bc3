"""Looking into batches and outputs of any structure."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_geom._errors import ProbeError
from lightning_geom.functional._labels import class_labels

LABEL_NAMES = ("label", "labels", "y", "target", "targets", "class", "classes", "class_id", "class_idx", "cls")


def _is_column(value: Any) -> bool:
    """A list of plain values, one per sample, as collating strings gives."""
    return isinstance(value, list | tuple) and all(isinstance(item, str | int | float) for item in value)


def fields(value: Any) -> dict[Any, Any]:
    """The direct parts of a container, by name or by position. Empty for anything else."""
    if isinstance(value, Tensor | str | type) or callable(value) or _is_column(value):
        return {}
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(getattr(value, "__dict__", {}))


def _leaves(value: Any, depth: int = 6) -> Iterator[Any]:
    if parts := fields(value):
        for part in parts.values() if depth else ():
            yield from _leaves(part, depth - 1)
    else:
        yield value


def tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in _leaves(value) if isinstance(leaf, Tensor)]


def map_tensors(batch: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A deep copy in which each tensor is replaced, whatever holds it."""
    return copy.deepcopy(batch, {id(tensor): change(tensor) for tensor in tensors(batch)})


def host_copy(batch: Any) -> Any:
    return map_tensors(batch, lambda tensor: tensor.detach().to("cpu", copy=True))


def primary(batch: Any) -> Any:
    """The first loader's batch, if this is the combined batch of several loaders."""
    parts = list(fields(batch).values())
    return primary(parts[0]) if parts and all(fields(part) for part in parts) else batch


def is_mask_name(name: Any) -> bool:
    return str(name).endswith("mask")


def main_field(batch: Any) -> Any:
    """The part of a batch that most likely is the model's input."""
    parts = fields(batch)
    inputs = [v for name, v in parts.items() if name not in LABEL_NAMES and not is_mask_name(name) and tensors(v)]
    # A vector beside a matrix is an index or a weight.
    return max(inputs, key=lambda v: tensors(v)[0].ndim > 1, default=next(iter(parts.values()), batch))


def label_columns(batch: Any) -> dict[Any, list[Any]]:
    """The parts of a batch that could be class labels, by name or position."""
    parts = fields(primary(batch))
    positional = isinstance(primary(batch), list | tuple) and 0 in parts
    main = main_field(primary(batch))
    columns = {}
    for name, value in parts.items():
        if value is main:
            continue
        if positional or name in LABEL_NAMES:
            if (classes := class_labels(value)) is not None:
                columns[name] = classes
            elif isinstance(value, Mapping):
                columns |= {key: c for key in LABEL_NAMES if (c := class_labels(value.get(key))) is not None}
    return columns


def count_samples(batch: Any) -> int:
    """The number of samples in a batch that we did not collate ourselves."""
    main = main_field(primary(batch))
    labels = next(iter(label_columns(batch).values()), None)
    shapes = [tensor.shape for tensor in tensors(main) if tensor.ndim]
    if not shapes:
        if _is_column(main) and len(main):
            return len(main)
        raise ProbeError(
            f"Found no tensor of samples in a batch of type {type(batch).__name__}. "
            "Give tensors such as `(x, y)`, a Dataset or a DataLoader."
        )
    shape = shapes[0]
    if labels is None or len(labels) == shape[0]:
        return shape[0]
    is_sequence = len(shape) == 3 or (len(shape) == 2 and not tensors(main)[0].is_floating_point())
    if is_sequence and shape[1] == len(labels):
        return len(labels)
    raise ProbeError(
        f"The inputs have shape {tuple(shape)} and the labels have shape ({len(labels)},). Give one label per sample."
    )


def select(batch: Any, count: int, rows: list[int]) -> Any:
    """A copy of a batch of `count` samples that holds only `rows`."""
    chosen: dict[int, Any] = {}
    for leaf in _leaves(batch):
        if isinstance(leaf, Tensor):
            axis = next((axis for axis, size in enumerate(leaf.shape[:2]) if size == count), None)
            index = torch.tensor(rows, device=leaf.device)
            chosen[id(leaf)] = leaf.detach().clone() if axis is None else leaf.detach().index_select(axis, index)
        elif (_is_column(leaf) or getattr(leaf, "ndim", 0) > 0) and len(leaf) == count:
            chosen[id(leaf)] = [leaf[row] for row in rows] if _is_column(leaf) else leaf[rows]
    return copy.deepcopy(batch, chosen)
